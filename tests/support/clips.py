"""Clips of moving squares, and a detector that finds them by their colour."""

from fractions import Fraction

import av
import numpy as np
from scipy import ndimage

import frcnn
from frcnn.config.spec import InputSpec
from frcnn.inference.backend import Backend
from frcnn.structures.instances import Instances

WIDTH, HEIGHT, SIDE = 192, 128, 16
RED, GREEN, BLUE = range(3)
WALL = 90


class ColourBackend(Backend):
    """A patch of pure colour is an object, and scores its brightness."""

    classes = ("red", "green", "blue")
    input, batch_size = InputSpec(long_side=WIDTH), 1
    threshold = 0.5

    def __init__(self):
        self.best_thresholds = {"red": 0.9, "green": 0.3, "blue": 0.3}

    def detect(self, pixels, selection, proposals):
        return [self._find(image, selection) for image in pixels]

    def _find(self, image, selection):
        rows = []
        for label, threshold in enumerate(selection.thresholds(3)):
            purity = image[..., label].astype(float) - np.delete(image, label, axis=2).max(axis=2)
            for y, x in ndimage.find_objects(ndimage.label(purity > 45)[0]):
                score = np.median(purity[y, x]) / 255
                if score >= threshold and min(x.stop - x.start, y.stop - y.start) >= 4:
                    rows.append((-score, x.start, y.start, x.stop, y.stop, label))
        table = np.array(sorted(rows)).reshape(-1, 6)
        return Instances(table[:, 1:5], -table[:, 0], table[:, 5].astype(int))


def colour_detector():
    return frcnn.Detector(ColourBackend())


def picture_of(*squares, wall=None):
    """Each square is a colour, a centre and perhaps a brightness. A wall hides the columns that it spans."""
    pixels = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    for colour, x, y, *brightness in squares:
        rows, columns = (
            slice(*np.clip([round(c) - SIDE // 2, round(c) + SIDE // 2], 0, None)) for c in (y, x)
        )
        pixels[rows, columns] = np.eye(3)[colour] * (brightness or [255])[0]
    if wall:
        pixels[:, slice(*wall)] = WALL
    return pixels


def write_clip(path, pictures, **container_options):
    with av.open(str(path), "w", container_options=container_options) as container:
        stream = container.add_stream(
            "h264", Fraction(25), options={"crf": "1", "preset": "ultrafast", "g": "25"}
        )
        stream.codec_context.width = WIDTH
        stream.codec_context.height = HEIGHT
        stream.codec_context.pix_fmt = "yuv444p"
        for pixels in pictures:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode(None))
    return path


def frames_of(path):
    with av.open(str(path)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def write_colour_bars(path, count=30, codec="h264", title=None, pixel_aspect=1):
    """Frames of one saturated colour, in BT.709 as a phone or a camera records them."""
    y, u, v = 63, 102, 240  # that standard's pure red
    planes = np.concatenate([np.full(64 * 48, y), np.full(32 * 24, u), np.full(32 * 24, v)]).astype(np.uint8)
    with av.open(
        str(path), "w", options={"movflags": "faststart"} if path.suffix == ".mp4" else {}
    ) as container:
        container.metadata["title"] = title or "bars"
        stream = container.add_stream(codec, 10, options={"g": "1"})
        stream.codec_context.width, stream.codec_context.height, stream.codec_context.colorspace = 64, 48, 1
        stream.codec_context.sample_aspect_ratio = Fraction(pixel_aspect)
        for _ in range(count):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(planes.reshape(-1, 64), "yuv420p")))
        container.mux(stream.encode(None))
    return path
