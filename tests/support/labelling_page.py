"""The labelling page's server in a thread, with a model whose detections are known."""

import socket
import threading
from contextlib import contextmanager
from unittest import mock

import httpx
import numpy as np
import uvicorn
from PIL import Image

import frcnn
from frcnn.api.labelling import labelling
from frcnn.inference.detector import Detector
from frcnn.labelling.assisted.routes import create_app
from serving import Scripted

WIDTH, HEIGHT = 200, 100
CAT, DOG, FAINT = [20, 10, 60, 50], [100, 20, 160, 80], [170, 60, 190, 90]
"""What the model finds in every photo. It is not sure enough of the last to suggest it."""


def write_photos(folder, count=3):
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        pixels = np.random.default_rng(number).integers(0, 256, (HEIGHT // 4, WIDTH // 4, 3), np.uint8)
        Image.fromarray(pixels).resize((WIDTH, HEIGHT)).save(folder / f"{number}.jpg")
    return folder


def scripted_detector():
    rows = (0, 0.9, CAT), (1, 0.8, DOG), (0, 0.05, FAINT)
    return Detector(
        Scripted(
            ["cat", "dog"],
            [(label, score, np.divide(box, [WIDTH, HEIGHT] * 2)) for label, score, box in rows],
        )
    )


@contextmanager
def opened(photos, out, **options):
    """An assistant that works only when it is told to."""
    with (
        mock.patch("frcnn.api.labelling.load", return_value=scripted_detector()),
        labelling(photos, out, **options) as assistant,
    ):
        yield assistant


@contextmanager
def served(assistant, port=0, password=""):
    server = uvicorn.Server(uvicorn.Config(create_app(assistant, password), log_level="warning"))
    with socket.create_server(("127.0.0.1", port)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            address = f"http://127.0.0.1:{listener.getsockname()[1]}"
            with httpx.Client(base_url=address, trust_env=False, timeout=60, verify=False) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join(10)


def labels_in(folder):
    """By each photo's name, as a reader of datasets finds them."""
    return {
        image.path.name: [(one.name, *map(round, one.box)) for one in image]
        for image in frcnn.read_dataset(folder)
    }
