"""Token authentication for the web UI."""

import html
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from starlette.datastructures import QueryParams
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

FORBIDDEN_MESSAGE = "The token is missing or wrong. Open the address that `stkernels app` printed."


class TokenMiddleware:
    """Passes on only requests for `/?token=TOKEN` and for paths under `/TOKEN/`.

    `/TOKEN` becomes the ASGI root path, so the page builds every URL with it. A cookie would be
    unsafe: browsers send it to all ports of 127.0.0.1, including those of other users' servers.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self.app, self.token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        path = scope["path"]
        if path == "/":
            token = QueryParams(scope["query_string"]).get("token", "")
            path = f"/{self.token}/"
        else:
            token = path.removeprefix("/").partition("/")[0]
        if secrets.compare_digest(token.encode(), self.token.encode()):
            scope = {**scope, "path": path, "root_path": f"/{self.token}"}
            await self.app(scope, receive, send)
        elif scope["type"] == "websocket":
            await WebSocketClose()(scope, receive, send)  # the handshake gets status 403
        else:
            await PlainTextResponse(FORBIDDEN_MESSAGE, 403)(scope, receive, send)


@contextmanager
def create_redirect_file(url: str) -> Iterator[Path]:
    """Yield an HTML file with mode 0600 that redirects to `url`.

    The browser gets this file's path, because its command line is visible to all users.
    """
    with tempfile.NamedTemporaryFile("w", prefix="stkernels-", suffix=".html") as file:
        file.write(f'<meta http-equiv="refresh" content="0;url={html.escape(url)}">')
        file.flush()
        yield Path(file.name)
