"""The routes."""

import asyncio
from base64 import b64encode
from dataclasses import asdict, dataclass
from functools import lru_cache, partial
from importlib.metadata import version
from importlib.resources import files
from io import BytesIO
from typing import Annotated, Any

from fastapi import FastAPI, HTTPException, Query, Request
from fastapi.responses import HTMLResponse, Response
from PIL import Image

from frcnn.data.detections import listed_classes
from frcnn.data.images import decode_image, resized_pixels
from frcnn.inference.backend import UNLIMITED
from frcnn.inference.detector import (
    Detector,
    images_read_at_once,
    pixel_range_in,
    thresholds_of,
    without_masks,
)
from frcnn.inference.thresholds import parse_thresholds
from frcnn.report.palette import class_colour
from frcnn.server import schema
from frcnn.server.batching import Batcher
from frcnn.server.uploads import Uploads, Worker, discard
from frcnn.structures.boxes import Size
from frcnn.structures.shapes import Shape
from frcnn.structures.tracing import contours
from frcnn.structures.transform import Transform
from frcnn.utils.console import log
from frcnn.utils.errors import FrcnnError, TooLargeError

_POLICY = "default-src 'self'; style-src 'unsafe-inline'; img-src data:"
_SCRIPTS = ("page", "boxes", "captions", "elements", "outlines", "requests")
_PREVIEW_SIDE = 2000
_TRACED_SIDE = 1000
_RING_UNITS = 10_000


@dataclass(frozen=True)
class Limits:
    queue: int
    """How many uploads may be waiting or being worked on."""
    max_bytes: int
    max_pixels: int


def create_app(detector: Detector, limits: Limits) -> FastAPI:
    # FastAPI's own pages for the schema load their scripts from the internet.
    app = FastAPI(title="frcnn", version=version("frcnn"), docs_url=None, redoc_url=None)
    uploads = Uploads(limits.max_bytes, room=limits.queue * limits.max_bytes)
    worker = Worker(limits.queue, threads=images_read_at_once(detector))
    batcher = Batcher()
    box_detector = without_masks(detector)
    pixel_range = pixel_range_in(detector)
    warn_once = lru_cache(maxsize=256)(log.warning)

    @app.post(
        "/detect",
        response_model=schema.Result,
        response_model_exclude_unset=True,
        responses={
            status: {"model": schema.Refusal, "description": why} for status, why in schema.REFUSALS.items()
        },
        openapi_extra={"requestBody": schema.UPLOAD},
    )
    async def detect(
        request: Request,
        threshold: schema.Threshold = None,
        classes: schema.Classes = None,
        max_detections: Annotated[int | None, Query(ge=1, le=UNLIMITED)] = None,
        masks: Annotated[bool | None, Query(description="false leaves out the masks, to save time")] = None,
        preview: Annotated[bool, Query(description="Also give the image as it was decoded")] = False,
    ) -> dict[str, Any]:
        """Find the objects in an image."""

        def work(name: str | None, content: bytes) -> dict[str, Any]:
            chosen = box_detector if masks is False else detector
            try:
                general, by_name = parse_thresholds([] if threshold is None else [str(threshold)], None)
                image = decode_image(content, name or "the upload", limits.max_pixels, pixel_range)
                found = batcher.detect(
                    chosen,
                    image,
                    threshold=thresholds_of(detector, general) | by_name if by_name else general,
                    classes=listed_classes(classes or [], detector.classes),
                    max_detections=max_detections,
                )
            except TooLargeError as error:
                raise HTTPException(413, f"{error}; frcnn serve --max-megapixels raises it") from None
            except FrcnnError as error:
                raise HTTPException(400, str(error)) from None
            answer: dict[str, Any] = found.to_dict() | {"image": name}
            if preview:
                is_capped = len(found) == max_detections
                answer["preview"] = schema.Preview(picture=_preview_url(image), capped=is_capped)
                for entry, shape in zip(answer["detections"], found.shapes or (), strict=False):
                    entry["rings"] = _rings(shape, Size(*image.size)) if shape else []
            return answer

        try:
            warnings = schema.check_keys(request.query_params)
            for warning in warnings:
                warn_once(warning)
            if masks and not detector.gives_masks:
                raise HTTPException(400, "this server gives no masks; start it with frcnn serve --masks")
            worker.refuse_if_full()
            name, content = await uploads.receive(request)
            answer = await worker.run(partial(work, name, content), request)
            return answer | {"warnings": warnings} if warnings else answer
        except HTTPException:
            await discard(request)
            raise
        except asyncio.CancelledError:
            raise HTTPException(503, "the server is shutting down") from None

    @app.get("/health")
    async def health() -> dict[str, str]:
        """Answers at once, even when the queue is full."""
        return {"status": "ok"}

    @app.get("/model", response_model_exclude_defaults=True)
    async def model() -> schema.Model:
        """The model's classes, their colours and thresholds, and the limits on an upload."""
        colours = ["#" + bytes(class_colour(label)).hex() for label in range(len(detector.classes))]
        skeleton = detector.skeleton
        return schema.Model(
            classes=list(detector.classes),
            colours=colours,
            threshold=detector.threshold,
            best_thresholds=thresholds_of(detector, "best") if detector.best_thresholds else None,
            masks=detector.gives_masks,
            skeleton=schema.Skeleton(**asdict(skeleton)) if skeleton else None,
            most_bytes=limits.max_bytes,
            most_pixels=limits.max_pixels,
        )

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return HTMLResponse(
            (files("frcnn.server") / "page.html").read_bytes(), headers={"Content-Security-Policy": _POLICY}
        )

    @app.get("/{name}.js", include_in_schema=False)
    async def script(name: str) -> Response:
        if name not in _SCRIPTS:
            raise HTTPException(404)
        return Response((files("frcnn.server") / f"{name}.js").read_bytes(), media_type="text/javascript")

    return app


def _preview_url(image: Image.Image) -> str:
    """A JPEG of the bare pixels. A browser would decode some uploads differently, and others not at all."""
    size = _shrunk(Size(*image.size), _PREVIEW_SIDE)
    Image.fromarray(resized_pixels(image, size)).save(content := BytesIO(), "JPEG", quality=90)
    return "data:image/jpeg;base64," + b64encode(content.getvalue()).decode()


def _rings(shape: Shape, size: Size) -> list[list[int]]:
    """A mask's contours, as finely as a screen shows them."""
    shown = _shrunk(size, _TRACED_SIDE)
    parts = contours(shape.transformed(Transform.resize(size, shown)).patch(shown))
    return [
        (ring / shown * _RING_UNITS).round().astype(int).ravel().tolist() for rings in parts for ring in rings
    ]


def _shrunk(size: Size, long_side: int) -> Size:
    scale = min(long_side / max(size), 1)
    return Size(*(max(round(side * scale), 1) for side in size))
