"""Opening a review, and serving its page on loopback."""

import errno
import logging
import socket
import threading
import webbrowser
from collections.abc import Callable
from pathlib import Path

import uvicorn

from fsodkit.artifacts.store import Ref
from fsodkit.errors import InputError, check_path_encoding
from fsodkit.formats.readers.layer_file import read_layer
from fsodkit.review.app import ReviewApi
from fsodkit.review.editing import Editor
from fsodkit.review.edits_file import EditsFile, is_edits_file
from fsodkit.review.security import HOST, AccessGuard
from fsodkit.review.session import Session, StageOptions
from fsodkit.scenes.files import resolve_existing_path
from fsodkit.scenes.sources import find_scenes

log = logging.getLogger(__name__)

_SHUTDOWN_TIMEOUT_S = 2


def open_session(
    options: StageOptions, *, examples: Path | None = None, edits: Path | None = None, detections: Ref = None
) -> Session:
    """Open or create the review of `options.sources`.

    Args:
        examples: A label file whose boxes are imported. Without `edits`, an edits file or a GeoPackage that
            does not exist is used as `edits` instead.
        edits: The edits file; by default, named after the first source, in the working directory.
        detections: A `detections` artifact to review instead of the last round's.
    """
    images = find_scenes(options.sources)
    if examples and not edits:
        is_new_geopackage = examples.suffix.lower() == ".gpkg" and not examples.exists()
        if is_new_geopackage or is_edits_file(examples):
            edits, examples = examples, None
    examples = resolve_existing_path(examples) if examples else None
    if options.zones:
        read_layer(resolve_existing_path(options.zones), "zones")  # reports a bad file now, not in step 4
    artifact = None
    if detections:
        artifact = options.workspace.resolve(detections, ("detections",), hint="Run `fsodkit predict`.")
    first_source = Path(options.sources[0])
    name = first_source.resolve().name if first_source.is_dir() else images[0].id
    edits = (edits or Path(f"{name}-edits.gpkg")).expanduser().absolute()
    check_path_encoding(str(edits))
    log.info("%s %s", "Continuing" if edits.exists() else "Saving edits in", edits)
    session = Session(EditsFile(edits, images), options)
    if examples:
        Editor(session).import_examples(examples)
    # The same command line, run again, continues with the rounds that followed its detections.
    if artifact and not (session.round and session.edits.state.get("opened_digest") == artifact.digest):
        session.set_detections(artifact)
        Editor(session).import_round_examples()
    return session


def serve(session: Session, port: int, open_browser: bool, on_ready: Callable[[str], None]) -> None:
    """Serve the page until interrupted.

    Args:
        port: The TCP port on loopback; 0 for any free one.
        on_ready: Receives the page's URL, which holds the token, once the port accepts connections.
    """
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        cause = "it is in use" if error.errno == errno.EADDRINUSE else error.strerror
        raise InputError(f"Cannot listen on --port {port}: {cause}. Choose another, or omit it.") from error
    # Connections inherit it. Otherwise a response's body waits 40 ms for the acknowledgement of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with listener:
        api = ReviewApi(session)
        guard = AccessGuard(api.build_app(), listener.getsockname()[1])
        config = uvicorn.Config(
            guard,
            log_level="warning",
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_S,
        )
        try:
            on_ready(guard.url)
            if open_browser:
                threading.Thread(target=webbrowser.open, args=[guard.launch_url], daemon=True).start()
            uvicorn.Server(config).run([listener])
        finally:
            api.close()
