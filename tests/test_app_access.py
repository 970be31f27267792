"""The web UI's token, and the interface that it listens on."""

import http.client
import re
import stat
import time
from contextlib import closing
from pathlib import Path

import pytest

from .app_server import start_server

pytest.importorskip("nicegui")

WEBSOCKET_HEADERS = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "MDEyMzQ1Njc4OWFiY2RlZg==",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its browser is a script that writes its own arguments to browser-arguments."""
    directory = tmp_path_factory.mktemp("app")
    (browser := directory / "browser").write_text(
        '#!/bin/sh\necho "$@" > partial && mv partial browser-arguments\n'
    )
    browser.chmod(0o755)
    with start_server(directory, BROWSER=str(browser)) as server:
        yield server


def send_request(server, path, method="GET", headers=None):
    with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request(method, path, headers=headers or {})
        response = connection.getresponse()
        return response.status, response.read().decode(errors="replace")


def test_page_needs_the_token(server):
    assert len(server.token) >= 32
    assert send_request(server, f"/?token={server.token}")[0] == 200
    for query in ("", "?token=", f"?token={server.token[:-1]}", "?token=%C3%A9"):
        status, body = send_request(server, f"/{query}")
        assert status == 403
        assert server.token not in body


def test_every_other_route_needs_the_token(server):
    _, html = send_request(server, f"/?token={server.token}")
    upload_path = re.search(r"/_nicegui/client/[\w-]+/upload/\d+", html)[0]
    asset_paths = set(re.findall(rf'(?:src|href)="/{server.token}(/[^"]+)"', html))
    assert any("/static/" in path for path in asset_paths)
    socket_path = "/_nicegui_ws/socket.io/?EIO=4&transport="
    for path, method, headers, expected_status in [
        *((path, "GET", {}, 200) for path in asset_paths),
        (upload_path, "POST", {}, 200),
        (f"{socket_path}polling", "GET", {}, 200),
        (f"{socket_path}websocket", "GET", WEBSOCKET_HEADERS, 101),
        ("/unknown", "GET", {}, 404),
    ]:
        for prefix in ("", f"/{'0' * len(server.token)}", f"/{server.token}0"):
            assert send_request(server, prefix + path, method, headers)[0] == 403, path
        status, _ = send_request(server, f"/{server.token}{path}", method, headers)
        assert status == expected_status, path


def test_token_is_in_no_command_line(server):
    arguments_file, deadline = server.directory / "browser-arguments", time.monotonic() + 120
    while not arguments_file.exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    browser_arguments = arguments_file.read_text().strip()
    assert server.token not in browser_arguments
    redirect_file = Path(browser_arguments.removeprefix("file://"))
    assert stat.S_IMODE(redirect_file.stat().st_mode) == 0o600
    assert server.url in redirect_file.read_text()
    if (command_line := Path(f"/proc/{server.pid}/cmdline")).exists():
        assert server.token not in command_line.read_text()


def test_only_the_loopback_interface_is_served(server):
    headers = {"Host": "rebound.example"}
    assert send_request(server, f"/?token={server.token}", headers=headers)[0] == 400
    if (sockets := Path("/proc/net/tcp")).exists():
        rows = [line.split() for line in sockets.read_text().splitlines()]
        bound = {row[1] for row in rows if row[1].endswith(f":{server.port:04X}")}
        assert bound == {f"0100007F:{server.port:04X}"}
