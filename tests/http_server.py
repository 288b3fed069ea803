"""Serves a directory by ranges on a loopback port. An optional `server.json` there configures it.

The size of each response body is appended to the file `bytes-sent`.
"""

import json
import subprocess
import sys
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        config_path = Path("server.json")
        config = json.loads(config_path.read_text()) if config_path.exists() else {}
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        path = Path(Path(query.get("file", url.path)).name)
        if Path("fail-once").exists():
            Path("fail-once").unlink()
            return self.send_error(503)
        received = query | dict(self.headers)
        if any(received.get(name) != value for name, value in config.get("required", {}).items()):
            return self.send_error(403)
        if not path.is_file():
            return self.send_error(404)
        body = path.read_bytes()
        byte_range = self.headers.get("Range")
        self.send_response(206 if byte_range else 200)
        if byte_range:
            first, last = map(int, byte_range.removeprefix("bytes=").split("-"))
            self.send_header("Content-Range", f"bytes {first}-{min(last, len(body) - 1)}/{len(body)}")
            body = body[first : last + 1]
        for name, value in (config.get("headers", {}) | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with Path("bytes-sent").open("a") as log:
                print(len(body), file=log)
            self.wfile.write(body)

    do_HEAD = do_GET


@contextmanager
def serve_directory(directory):
    """Yield the base URL of a server process for `directory`."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, __file__], cwd=directory, **pipes) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.terminate()


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    print(server.server_port, flush=True)
    server.serve_forever()
