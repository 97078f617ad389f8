"""Making a network's inputs of images, on the host. `model/card.py` has the subclass that uses a GPU."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from frcnn.config.spec import InputSpec, PixelRange
from frcnn.data.images import ImageSource, read_image, resampled, resampled_without_antialias
from frcnn.structures.boxes import Size
from frcnn.structures.transform import Transform


class Feeder:
    decoders = 1
    """How many threads may read and resize at once. A CPU needs its other cores for the network."""

    def __init__(self, spec: InputSpec) -> None:
        self.spec = spec

    def selected(self) -> AbstractContextManager[object]:
        """The context in which the other methods, and the back end, must be called."""
        return nullcontext()

    def read(self, source: ImageSource, bgr: bool, pixel_range: PixelRange | None) -> Any:
        """A picture, which has a `size`."""
        return read_image(source, bgr=bgr, pixel_range=pixel_range)

    def resized(self, picture: Any, transform: Transform) -> Any:
        return (resampled if self.spec.antialias else resampled_without_antialias)(picture, transform)

    def canvas(self, size: Size) -> Size:
        """Only inputs with the same canvas share a batch, so that no result depends on its company."""
        return size

    def stacked(self, inputs: Sequence[Any]) -> Any:
        return np.stack(inputs)
