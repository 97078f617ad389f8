"""A server in a thread, and a back end for it that needs no network."""

import socket
import threading
from contextlib import contextmanager

import httpx
import numpy as np
import uvicorn

from frcnn.config.spec import InputSpec
from frcnn.inference.backend import Backend
from frcnn.server.app import Limits, create_app
from frcnn.structures.instances import Instances
from frcnn.structures.provenance import Provenance

LIMITS = Limits(queue=4, max_bytes=200_000, max_pixels=1_000_000)


class Scripted(Backend):
    """Finds the same objects in any image. Each is a label, a score and a box in shares of the sides."""

    input, batch_size, provenance = InputSpec(long_side=64), 1, Provenance()
    gives_masks = False
    threshold = 0.5

    def __init__(self, classes, objects, best_thresholds=()):
        self.classes, self.objects = tuple(classes), sorted(objects, key=lambda row: -row[1])
        self.best_thresholds = dict(best_thresholds)

    def detect(self, pixels, selection, proposals):
        labels, scores, boxes = zip(*self.objects, strict=True)
        height, width = pixels.shape[1:3]
        found = Instances(
            np.float32(boxes) * np.float32([width, height] * 2), np.float32(scores), np.array(labels)
        )
        thresholds = np.float32(selection.thresholds(len(self.classes)))
        return [found[found.scores >= thresholds[found.labels]][: selection.max_detections]]


@contextmanager
def serving(detector, limits=LIMITS, port=0):
    server = uvicorn.Server(uvicorn.Config(create_app(detector, limits), log_level="warning"))
    with socket.create_server(("127.0.0.1", port)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with httpx.Client(
                base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", trust_env=False, timeout=60
            ) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join(10)
