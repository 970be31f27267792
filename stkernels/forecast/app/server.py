"""Serves the web UI on the loopback interface."""

import contextlib
import secrets
import socket
import threading
import webbrowser
from pathlib import Path

import uvicorn
from fastapi import FastAPI
from nicegui import app, ui
from starlette.middleware.trustedhost import TrustedHostMiddleware

from ..errors import ForecastError
from ..processes import usable_device
from .access import TokenMiddleware, create_redirect_file
from .page import Page
from .workspace import Workspace

HOST = "127.0.0.1"
RESPONSE_HEADERS = [
    # The browser loads nothing from other origins, and no other site can frame the page.
    (
        "Content-Security-Policy",
        "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'none'",
    ),
    ("Referrer-Policy", "no-referrer"),  # every URL contains the token
]


def serve(port: int, runs_directory: Path, open_browser: bool, device: str | None) -> None:
    usable_device(device)
    try:
        # Bound before the token is printed, so that no other process can take the port and get it.
        listener = socket.create_server((HOST, port))
    except OSError as error:
        raise ForecastError(f"port {port} is not free; choose another --port") from error
    workspace = Workspace(runs_directory.expanduser(), device)
    app.on_shutdown(workspace.stop_training)

    @ui.page("/")
    def build_page() -> None:
        Page(workspace)

    root = FastAPI(openapi_url=None)
    ui.run_with(root, title="stkernels", reconnect_timeout=30, show_welcome_message=False)
    token = secrets.token_hex(24)
    # The host check blocks DNS rebinding.
    guarded = TrustedHostMiddleware(TokenMiddleware(root, token), [HOST, "localhost"])
    config = uvicorn.Config(guarded, ws="wsproto", log_level="warning", headers=RESPONSE_HEADERS)
    url = f"http://{HOST}:{port}/?token={token}"
    with listener, contextlib.ExitStack() as stack, contextlib.suppress(KeyboardInterrupt):
        print(f"The web UI is at {url}", flush=True)
        if open_browser:
            redirect_uri = stack.enter_context(create_redirect_file(url)).as_uri()
            # In a thread, because `open` waits for some browsers to exit.
            threading.Thread(target=webbrowser.open, args=[redirect_uri], daemon=True).start()
        uvicorn.Server(config).run([listener])
