"""Fingerprints and credentials of scenes on a loopback HTTP server."""

import base64
import hashlib
import json
from types import SimpleNamespace
from urllib.parse import quote

import pytest
import rasterio.shutil

from fsodkit import credentials
from fsodkit.artifacts.schemas.tiles import read_tiles
from fsodkit.artifacts.sources import find_changed_sources
from fsodkit.errors import InputError
from fsodkit.scenes.sources import list_scene_files, resolve_scene_paths
from tests.artifacts.squares import write_squares
from tests.http_server import serve_directory
from tests.scenes.rasters import UTM, noise, render_scene, write

SECRET = "SECRET0123456789"


def clear_credentials():
    """Simulate the start of a new process."""
    credentials._given_urls.clear()
    credentials._stored_urls.clear()


@pytest.fixture
def server(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("served")
    write(directory / "a.tif", noise(3, 40, 40), **UTM)
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def configure(**config):
        (directory / "server.json").write_text(json.dumps(config))

    with serve_directory(directory) as url:
        yield SimpleNamespace(url=url, directory=directory, configure=configure)
    clear_credentials()


def test_query_that_the_server_ignores_adds_no_sidecar(server):
    url = f"{server.url}/a.tif?v=2"
    assert list_scene_files(resolve_scene_paths(url)) == [url]


def assert_no_secret(directory, *results):
    assert [result for result in results if SECRET in result.stdout + result.stderr] == []
    files = (path for path in directory.rglob("*") if path.is_file())
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []


@pytest.mark.parametrize(
    ("before", "after", "is_downloaded"),
    [
        ({"ETag": '"a"'}, {"ETag": '"b"'}, False),
        ({"Last-Modified": "Mon, 01 Jan 2024"}, {"Last-Modified": "Tue, 02 Jan 2024"}, False),
        ({"ETag": 'W/"weak"'}, {"ETag": 'W/"weak"'}, True),
        ({}, {}, True),
    ],
)
def test_a_change_to_the_last_byte_of_a_url_is_detected(make, server, before, after, is_downloaded):
    path = server.directory / "large.tif"
    sources = [f"{server.url}/large.tif"]
    path.write_bytes(bytes(1_000_000))
    server.configure(headers=before)
    assert [make(sources=sources).id for _ in range(2)] == ["model:v1", "model:v1"]
    path.write_bytes(bytes(999_999) + b"!")
    server.configure(headers=after)
    assert make(sources=sources).id == "model:v2"
    byte_count = sum(map(int, (server.directory / "bytes-sent").read_text().split()))
    assert (byte_count >= 1_000_000) == is_downloaded


def test_a_missing_url_is_named_with_its_status(make, server):
    with pytest.raises(InputError, match=r"b\.tif cannot be reached.*404"):
        make(sources=[f"{server.url}/b.tif"])


@pytest.mark.parametrize(
    ("variable", "value", "required"),
    [
        ("GDAL_HTTP_HEADERS", "X-Key: abc", {"X-Key": "abc"}),
        ("GDAL_HTTP_USERPWD", "ann:pw", {"Authorization": "Basic YW5uOnB3"}),
    ],
)
def test_gdal_authentication_options_apply(cli, server, monkeypatch, variable, value, required):
    server.configure(required=required)
    assert cli("tile", f"{server.url}/a.tif").exit_code == 2
    monkeypatch.setenv(variable, value)
    assert len(read_tiles(cli("tile", f"{server.url}/a.tif").path).images) == 1


def test_a_fingerprint_request_is_retried_after_a_503(make, server):
    (server.directory / "fail-once").touch()
    url = f"{server.url}/a.tif"
    digest = hashlib.sha256((server.directory / "a.tif").read_bytes())
    assert make(sources=[url]).manifest.sources == {url: f"sha256:{digest.hexdigest()}"}
    assert not (server.directory / "fail-once").exists()


def test_a_changed_source_of_a_remote_vrt_is_recomputed(cli, server):
    rasterio.shutil.copy(server.directory / "a.tif", server.directory / "a.vrt", driver="VRT")
    first = cli("tile", f"{server.url}/a.vrt").path
    assert cli("tile", f"{server.url}/a.vrt").path == first
    write(server.directory / "a.tif", noise(3, 40, 40, low=7, high=8), **UTM)
    (tile,) = read_tiles(cli("tile", f"{server.url}/a.vrt").path).images
    assert (render_scene(tile.path)[0] == 7).all()


@pytest.mark.parametrize("form", ["query", "user_info", "vsicurl", "vsicurl_options"])
def test_a_signed_url_is_not_stored_and_a_new_signature_is_the_same_input(cli, server, tmp_path, form):
    results = []
    for secret in (f"{SECRET}a", f"{SECRET}b"):
        url = f"{server.url}/a.tif?sv=1&se={secret[-1]}&sig={secret}"
        required = {"sig": secret}
        if form == "user_info":
            url = f"{server.url}/a.tif".replace("//", f"//ann:{secret}@")
            required = {"Authorization": "Basic " + base64.b64encode(f"ann:{secret}".encode()).decode()}
        url = {"vsicurl": f"/vsicurl/{url}", "vsicurl_options": f"/vsicurl?url={quote(url)}"}.get(form, url)
        server.configure(required=required)
        clear_credentials()
        results.append(cli("tile", url, "--json"))
    assert [result.json["reused"] for result in results] == [False, True]
    server.configure(required={"sig": "another"})
    rejected = cli("tile", url)
    assert rejected.exit_code == 2 and "403" in rejected.stderr
    assert_no_secret(tmp_path, *results, rejected, cli("show", "tiles:v1"))


def test_a_query_that_selects_a_resource_is_another_input(cli, server):
    write(server.directory / "b.tif", noise(3, 20, 20), **UTM)
    urls = [f"{server.url}/get.tif?file={name}.tif&token={SECRET}" for name in "ab"]
    assert [tile.width for tile in read_tiles(cli("tile", *urls).path).images] == [40, 20]


def test_urls_that_differ_only_in_a_token_are_not_merged(server):
    with pytest.raises(InputError, match=r"/get is given twice"):
        resolve_scene_paths([f"{server.url}/get?token=1", f"{server.url}/get?token=2"])


def test_a_later_command_takes_signed_urls_from_the_environment(cli, server, tmp_path, monkeypatch):
    scene_directory, *options = write_squares(server.directory / "data")
    for path in scene_directory.iterdir():
        path.copy_into(server.directory)
    urls = [f"{server.url}/{name}.tif?token={SECRET}" for name in "abcd"]
    server.configure(required={"token": SECRET})
    prepared = cli("prepare-splits", *urls, *options)
    assert prepared.exit_code == 0, prepared.stderr
    clear_credentials()
    rejected = cli("tile")
    assert rejected.exit_code == 2 and "set FSODKIT_SIGNED_URLS" in rejected.stderr
    monkeypatch.setenv("FSODKIT_SIGNED_URLS", " ".join(urls))
    tiled = cli("tile")
    assert len(read_tiles(tiled.path).images) == 4
    assert_no_secret(tmp_path, prepared, rejected, tiled)


def test_predict_writes_no_credential(unbroken, cli, server, tmp_path):
    server.configure(required={"X-Amz-Signature": SECRET})
    url = f"{server.url}/a.tif?X-Amz-Credential={SECRET}&X-Amz-Signature={SECRET}"
    arguments = ["predict", url, "--model", unbroken["finetune"].ended.path, "--min-score", 0, "--json"]
    results = [cli(*arguments, "-o", f"found.{suffix}") for suffix in ("csv", "gpkg", "json")]
    assert [result.exit_code for result in results] == [0, 0, 0]
    assert f"{server.url}/a.tif," in (tmp_path / "found.csv").read_text()
    assert_no_secret(tmp_path, *results)


def test_a_signed_url_and_fingerprint_of_release_0_1_are_valid(ws, server):
    server.configure(required={"token": SECRET}, headers={"ETag": '"a"'})
    body = (server.directory / "a.tif").read_bytes()
    url = f"{server.url}/a.tif?token={SECRET}"
    recorded = {url: "http:" + hashlib.sha256(f'"a" {len(body)} '.encode() + body).hexdigest()}
    assert find_changed_sources(recorded, ws.hashes) == {}
    assert render_scene(url)[0].shape == (40, 40, 3)
    server.configure(required={"token": SECRET}, headers={"ETag": '"b"'})
    assert find_changed_sources(recorded, ws.hashes) == {f"{server.url}/a.tif": "has changed"}


def test_a_local_vrt_supplies_the_credentials_of_its_sources(ws, make, server, tmp_path):
    path = tmp_path / "a.vrt"
    for secret in (f"{SECRET}a", f"{SECRET}b"):
        server.configure(required={"token": secret})
        rasterio.shutil.copy(f"{server.url}/a.tif?token={secret}", path, driver="VRT")
        artifact = make(sources=list_scene_files([str(path)]))
        clear_credentials()
        ws.check_sources(artifact)
        assert (artifact.id, len(artifact.manifest.sources)) == ("model:v1", 2)
    assert_no_secret(ws.root)
