"""The server's access rules and errors, over HTTP to a process of its own."""

import asyncio
import http.client
import json
import signal
import socket
from contextlib import closing
from urllib.parse import urlsplit

import pytest
from starlette.responses import Response

from benchmarks.review_driver import start_server
from fsodkit.review.security import AccessGuard
from fsodkit.review.server import serve
from tests.review.harbour import open_review, write_harbour

EDIT = {"add": [{"role": "examples", "box": [1, 1, 9, 9], "label": "boat"}]}


def send(server, path, body=None, headers=None):
    """Request `path`, which is under the token unless it is absolute. Return the response and its content."""
    url = urlsplit(server.url)
    with closing(http.client.HTTPConnection(url.netloc)) as connection:
        connection.request(
            "GET" if body is None else "POST",
            path if path.startswith("/") else url.path + path,
            None if body is None else json.dumps(body),
            {"Content-Type": "application/json"} | (headers or {}),
        )
        response = connection.getresponse()
        return response, response.read()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("server")
    write_harbour(directory)
    with start_server(directory, "scene.tif") as server:
        yield server


@pytest.mark.parametrize(
    "path", ["", "main.js", "leaflet/index.js", "api/project", "api/scenes/0/tiles/0/0/0"]
)
def test_every_path_requires_the_token(server, path):
    response, _ = send(server, path)
    assert response.status == 200
    assert response.headers["Content-Security-Policy"].startswith("default-src 'self'")
    assert [send(server, prefix + path)[0].status for prefix in ("/", "/wrong/", "/%C3%A9/")] == [403] * 3


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "example.test"},
        {"Host": "127.0.0.1:1"},
        {"Origin": "http://example.test"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
    ],
)
def test_foreign_host_or_origin_cannot_edit(server, headers):
    assert send(server, "api/scenes/0/edits", EDIT, headers)[0].status == 403
    assert json.loads(send(server, "api/scenes/0")[1])["features"] == []


def test_listener_is_bound_to_loopback(tmp_path, monkeypatch):
    write_harbour(tmp_path)
    hosts = []
    monkeypatch.setattr(
        "uvicorn.Server.run", lambda _, sockets: hosts.extend(item.getsockname()[0] for item in sockets)
    )
    serve(open_review(tmp_path), 0, False, lambda url: hosts.append(urlsplit(url).hostname))
    assert hosts == ["127.0.0.1"] * 2


@pytest.mark.parametrize(
    "path",
    [
        "../app.py",
        "%2e%2e/app.py",
        "leaflet/../leaflet.py",
        "scene.tif",
        "api/scenes/1",
        "api/scenes/-1/tiles/0/0/0",
        "api/export/scene.tif",
        "docs",
    ],
)
def test_only_the_page_and_its_scenes_are_served(server, path):
    assert send(server, path)[0].status == 404


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("api/classes", {"name": " _ "}, "Invalid name"),
        ("api/threshold", {"minScore": 2}, "Invalid minScore"),
        ("api/scenes/0/edits", {"add": [{"role": "plots", "box": [0, 0, 1, 1]}]}, "Invalid role"),
        ("api/scenes/0/edits", {"add": [{"role": "rejects", "box": [0, 0, 1, float("nan")]}]}, "finite"),
        ("api/find", {}, "There are no examples"),
        ("api/export", {"suffix": ".csv"}, "There are no detections"),
    ],
)
def test_bad_request_gets_a_message(server, path, body, message):
    response, content = send(server, path, body)
    assert (response.status, message in json.loads(content)["detail"]) == (400, True)


def test_oversized_body_is_refused(server):
    assert send(server, "api/classes", {}, {"Content-Length": str(5 << 20)})[0].status == 413


def test_launch_url_redirects_once():
    guard = AccessGuard(Response(), 8000)
    messages = []

    async def record(message):
        messages.append(message)

    scope = {
        "type": "http",
        "path": urlsplit(guard.launch_url).path,
        "headers": [(b"host", b"localhost:8000")],
    }
    for _ in range(2):
        asyncio.run(guard(scope, None, record))
    assert [message["status"] for message in messages[::2]] == [303, 403]
    assert dict(messages[0]["headers"])[b"location"] == guard.url.encode()


def test_killed_server_loses_no_edit_and_the_next_has_a_new_token(tmp_path):
    artifact = write_harbour(tmp_path)
    with start_server(tmp_path, "scene.tif", "--detections", artifact.id) as server:
        send(server, "api/scenes/0/edits", EDIT)
        send(server, "api/threshold", {"minScore": 0.25})
        server.process.kill()
    with start_server(tmp_path, "scene.tif", "--detections", artifact.id) as restarted:
        assert send(restarted, urlsplit(server.url).path)[0].status == 403
        restarted.process.send_signal(signal.SIGINT)
        assert restarted.process.wait() == 0
    session = open_review(tmp_path, edits=server.edits)
    assert [feature.box for feature in session.edits.list_features()] == [(1, 1, 9, 9)]
    assert (session.min_score, session.round.artifact.id) == (0.25, artifact.id)


def test_bad_arguments_exit_with_a_message(cli, tmp_path):
    write_harbour(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as occupied:
        for args, message in (
            (["--port", occupied.getsockname()[1]], "it is in use"),
            (["--bands", "9,2,1"], "--bands"),
            (["--edits", "edits.shp"], "suffix .gpkg"),
            (["--examples", "absent.csv"], "no such file"),
        ):
            result = cli("review", "scene.tif", "--no-browser", *args)
            assert (result.exit_code, message in result.stderr) == (2, True), result.stderr


def test_no_scene_opens_the_demo(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("fsodkit.stages.demo.SCENE_COUNT", 1)
    monkeypatch.setattr("uvicorn.Server.run", lambda *_: None)
    output = cli("review", "--no-browser", "--json").json
    assert output["edits"] == str(tmp_path / "scene_000-edits.gpkg")
    assert (tmp_path / "fsodkit-demo" / "synthetic" / "images" / "scene_000.tif").is_file()
