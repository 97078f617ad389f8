"""Joining the requests that wait for a GPU into batches."""

import threading
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from PIL import Image

from frcnn.data.detections import Detections
from frcnn.inference.detector import Detector


@dataclass(eq=False)
class _Request:
    detector: Detector
    image: Image.Image
    options: dict[str, Any]
    result: Future[Detections] = field(default_factory=Future)


class Batcher:
    """No request waits for company. Those that came while the detector was busy go together."""

    def __init__(self) -> None:
        self._waiting: list[_Request] = []
        self._turn = threading.Lock()

    def detect(self, detector: Detector, image: Image.Image, **options: Any) -> Detections:
        request = _Request(detector, image, options)
        self._waiting.append(request)
        with self._turn:
            if not request.result.done():
                self._answer(
                    [r for r in self._waiting.copy() if (r.detector, r.options) == (detector, options)]
                )
        return request.result.result()

    def _answer(self, batch: list[_Request]) -> None:
        for request in batch:
            self._waiting.remove(request)
        try:
            results = list(batch[0].detector.detect_many([r.image for r in batch], **batch[0].options))
        except Exception as error:  # the requests have the same options, and so share the fault
            for request in batch:
                request.result.set_exception(error)
            return
        for request, found in zip(batch, results, strict=True):
            request.result.set_result(found)
