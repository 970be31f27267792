"""Runs `stkernels app` in a subprocess."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple


class Server(NamedTuple):
    directory: Path
    port: int
    url: str  # as printed
    pid: int

    @property
    def token(self):
        return self.url.partition("?token=")[2]


@contextmanager
def start_server(directory, *arguments, **environment):
    directory.mkdir(exist_ok=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # NiceGUI behaves differently under pytest's variables.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST")} | environment
    command = [sys.executable, "-m", "stkernels", "app", "--port", str(port), *arguments]
    with subprocess.Popen(
        command, cwd=directory, env=environment, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            url = process.stdout.readline().split()[-1]
            assert url.startswith(f"http://127.0.0.1:{port}/?token=")
            yield Server(directory, port, url, process.pid)
            process.send_signal(signal.SIGINT)
            assert process.wait(120) == 0
        finally:
            process.kill()
