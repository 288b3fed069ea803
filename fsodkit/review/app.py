"""The HTTP interface of the page. Scenes are addressed by index, so no request names a path."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from fastapi import FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse, Response
from fastapi.staticfiles import StaticFiles

from fsodkit.artifacts.store import Artifact
from fsodkit.credentials import redact_credentials
from fsodkit.errors import FsodkitError, InputError
from fsodkit.review import requests, sampling, views
from fsodkit.review.editing import Editor
from fsodkit.review.edits_file import ConflictError
from fsodkit.review.exporting import PendingExport
from fsodkit.review.features import Feature
from fsodkit.review.jobs import Job, run_find
from fsodkit.review.session import Session
from fsodkit.review.tiles import TILE_SIZE_PX, TileSource
from fsodkit.scenes.input_spec import InputSpec
from fsodkit.structures.instances import Instances

_LEAFLET_DIRECTORY = "nicegui/elements/leaflet/dist"
_MAX_TILE_LEVEL = 20


class ReviewApi:
    """The endpoints. They run in worker threads, and hold a lock while they use the session."""

    def __init__(self, session: Session) -> None:
        scan = session.options.settings.scan
        self._session = session
        self._editor = Editor(session)
        self._tiles = TileSource(session.images, InputSpec().override(scan.bands, scan.alpha))
        self._tiles.open_scene(0)  # reports a bad --bands before the server starts
        self._lock = threading.RLock()
        self._estimate_lock = threading.Lock()
        self._job: Job | None = None
        self._exported: dict[str, Path] = {}

    def build_app(self) -> FastAPI:
        app = FastAPI(openapi_url=None)
        for method, path, endpoint in (
            ("GET", "project", self.get_project),
            ("GET", "status", self.get_status),
            ("GET", "scenes/{image}", self.get_scene),
            ("GET", "scenes/{image}/overview", self.get_overview),
            ("GET", "scenes/{image}/tiles/{level}/{column}/{row}", self.get_tile),
            ("GET", "scenes/{image}/detections", self.get_detections),
            ("GET", "scenes/{image}/changes", self.get_changes),
            ("POST", "scenes/{image}/edits", self.apply_edit),
            ("POST", "scenes/{image}/edits/{change_id}/revert", self.revert_edit),
            ("POST", "classes", self.save_class),
            ("POST", "threshold", self.set_threshold),
            ("POST", "find", self.start_find),
            ("DELETE", "job", self.cancel_job),
            ("POST", "proposal", self.propose_area),
            ("POST", "sample", self.draw_sample),
            ("DELETE", "sample", self.close_sample),
            ("POST", "plots/{number}", self.mark_plot),
            ("POST", "estimate", self.update_estimate),
            ("POST", "export", self.export_results),
            ("GET", "export/{name}", self.get_exported_file),
        ):
            app.add_api_route(f"/api/{path}", endpoint, methods=[method], response_model=None)
        for error_type in (FsodkitError, OSError, RequestValidationError):
            app.add_exception_handler(error_type, _create_error_response)
        app.mount(
            "/leaflet", StaticFiles(directory=str(distribution("nicegui").locate_file(_LEAFLET_DIRECTORY)))
        )
        app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
        return app

    def close(self) -> None:
        self._tiles.close()
        self.cancel_job()

    def get_project(self) -> dict[str, Any]:
        edits = self._session.edits
        images = [
            {"name": name, "width": image.width, "height": image.height}
            for name, image in zip(edits.image_names, edits.images, strict=True)
        ]
        with self._lock:
            is_georeferenced = edits.get_georeference(0) is not None
        return {
            "images": images,
            "editsPath": str(edits.path),
            "tileSize": TILE_SIZE_PX,
            "isGeoreferenced": is_georeferenced,
        }

    def get_status(self) -> dict[str, Any]:
        job = views.describe_job(self._job)  # read first, so that a finished job's revision is included
        with self._use_session() as session:
            exported = [
                {"name": name, "directory": str(path.parent)} for name, path in self._exported.items()
            ]
            return {"revision": session.edits.revision, "job": job, "exported": exported}

    def get_scene(self, image: int) -> Response:
        with self._use_session(image) as session:
            return JSONResponse(views.describe_session(session) | views.describe_scene(session, image))

    def get_overview(self, image: int) -> dict[str, float]:
        self._check_image(image)
        return {"progress": self._tiles.open_scene(image).overview_progress}

    def get_tile(self, image: int, level: int, column: int, row: int) -> Response:
        self._check_image(image)
        if not 0 <= level <= _MAX_TILE_LEVEL:
            raise HTTPException(404)
        tiles = self._tiles.open_scene(image)
        headers = {"Cache-Control": "private, max-age=3600"} if tiles.overview_progress == 1 else {}
        return Response(tiles.render(2**level, column, row), media_type="image/png", headers=headers)

    def get_detections(self, image: int, artifact: str) -> Response:
        with self._use_session(image) as session:
            if session.get_round().artifact.id != artifact:
                raise ConflictError("The detections have been replaced.")
            return Response(views.encode_detections(session, image), media_type="application/octet-stream")

    def get_changes(self, image: int) -> Response:
        with self._use_session(image) as session:
            return JSONResponse(views.describe_changes(session, image))

    def apply_edit(self, image: int, body: requests.EditRequest) -> Response:
        added = [Feature.from_box(item.role, image, item.box, item.label) for item in body.add]
        with self._use_session(image):
            return self._describe_edit(image, self._editor.edit(image, added, body.remove))

    def revert_edit(self, image: int, change_id: int) -> Response:
        with self._use_session(image):
            return self._describe_edit(image, self._editor.revert(change_id))

    def save_class(self, body: requests.ClassRequest) -> None:
        with self._use_session():
            if body.old_name is None:
                self._editor.add_class(body.name)
            else:
                self._editor.rename_class(body.old_name, body.name)

    def set_threshold(self, body: requests.ThresholdRequest) -> None:
        with self._use_session() as session:
            session.edits.save_state(min_score=body.min_score)

    def start_find(self) -> None:
        def load_result(detections: Artifact) -> None:
            with self._use_session() as session:
                session.set_detections(detections)

        with self._use_session() as session:
            self._check_no_job()
            self._job = Job(partial(run_find, **session.build_find_arguments()), load_result)

    def cancel_job(self) -> None:
        if self._job:
            self._job.cancel()

    def propose_area(self, body: requests.ProposalRequest) -> dict[str, Any] | None:
        skipped = Instances.from_boxes(
            [area.box for area in body.skipped], image_indices=[area.image for area in body.skipped]
        )
        with self._use_session() as session:
            areas = session.propose_area(skipped)
        return {"image": int(areas.image_indices[0]), "box": areas.boxes[0].tolist()} if len(areas) else None

    def draw_sample(self, body: requests.SampleRequest) -> None:
        with self._use_session() as session:
            sampling.draw_plots(session, body.plot_count)

    def close_sample(self) -> None:
        with self._estimate_lock, self._use_session() as session:
            sampling.close_sample(session)
            self._editor.clear_history()

    def mark_plot(self, number: int, body: requests.PlotRequest) -> None:
        with self._use_session() as session:
            sampling.set_plot_checked(session, number, body.is_checked)

    def update_estimate(self) -> None:
        """Run `count`, and save its counts under the number of checked plots. Editing continues meanwhile."""
        with self._estimate_lock:
            with self._use_session() as session:
                run_count = sampling.prepare_count(session)
            summary = run_count().manifest.summary
            checked_count = summary["plots"]["checked"] if summary["plots"] else 0
            with self._use_session() as session:
                estimates = session.edits.state.get("estimates", {})
                earlier = {key: counts for key, counts in estimates.items() if int(key) < checked_count}
                session.edits.save_state(estimates=earlier | {str(checked_count): summary["counts"]})

    def export_results(self, body: requests.ExportRequest) -> None:
        """Write the files, or start a job that does if the geometry needs the segmenter."""

        def write_files(objects: Artifact) -> None:
            with self._lock:
                self._exported = {path.name: path for path in export.write_files(objects)}

        with self._use_session() as session:
            export = PendingExport.from_session(session, body.suffix, body.geometry)
            if export.shape_stage:
                self._check_no_job()
                self._exported = {}
                self._job = Job(export.shape_stage, write_files)
            else:
                write_files(export.objects)

    def get_exported_file(self, name: str) -> Response:
        if name not in self._exported or not self._exported[name].is_file():
            raise HTTPException(404)
        # The report has inline styles and images, and no script.
        policy = "sandbox allow-modals; default-src 'none'; style-src 'unsafe-inline'; img-src data:"
        return FileResponse(
            self._exported[name],
            filename=name,
            content_disposition_type="inline" if name.endswith(".html") else "attachment",
            headers={"Content-Security-Policy": policy} if name.endswith(".html") else None,
        )

    @contextmanager
    def _use_session(self, image: int = 0) -> Iterator[Session]:
        self._check_image(image)
        with self._lock:
            self._session.refresh()
            yield self._session

    def _check_no_job(self) -> None:
        if self._job and self._job.is_running:
            raise ConflictError("Find or an export is already running. Wait for it, or cancel it.")

    def _check_image(self, image: int) -> None:
        if not 0 <= image < len(self._session.images):
            raise HTTPException(404)

    def _describe_edit(self, image: int, change_id: int) -> Response:
        state = views.describe_session(self._session) | views.describe_scene(self._session, image)
        return JSONResponse(state | {"changeId": change_id})


def _create_error_response(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        return JSONResponse({"detail": f"Invalid {first['loc'][-1]}: {first['msg']}."}, 400)
    status = 409 if isinstance(error, ConflictError) else 400 if isinstance(error, InputError) else 500
    return JSONResponse({"detail": redact_credentials(str(error))}, status)
