"""Views of the training images: as they are, or zoomed, mirrored, turned and recoloured."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch.utils.data
from numpy.typing import NDArray
from PIL import Image, ImageEnhance

from frcnn.config.recipe import Augmentation
from frcnn.config.spec import InputSpec
from frcnn.data.dataset import Sample
from frcnn.data.images import Pixels, read_image, resampled
from frcnn.data.objects import is_ordinary
from frcnn.model.batch import Target
from frcnn.structures.boxes import Floats, Size, area, clip, ratio, rescale
from frcnn.structures.instances import transformed
from frcnn.structures.transform import Transform
from frcnn.utils.errors import ImageError

MIN_VISIBLE = 0.4  # of an object that a crop cuts; a smaller piece is ignored
_ENHANCERS = (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color)


class ViewKey(NamedTuple):
    """Names a view for good: the same key always gives the same pixels, in whichever process."""

    image: int
    number: int = 0
    """0 is the image as it is. Odd ones are mirrored."""
    flipped: bool = False
    """Whether its cached features are mirrored."""


class Rendering(NamedTuple):
    """How a view is made of its image."""

    transform: Transform
    enhancements: tuple[float, ...] = ()
    """The factors for brightness, contrast and saturation."""


@dataclass(frozen=True)
class View:
    """One input and its ground truth. It holds arrays, which pass between processes without shared memory."""

    key: ViewKey
    size: Size
    target: Target[NDArray[Any]]
    proposals: Floats | None
    pixels: Pixels | None = None
    features: Sequence[NDArray[np.float16]] | None = None
    """A frozen backbone's [H, W, C] maps. The pixels stay beside them only if the head reads them too."""
    error: str = ""
    """Why the image could not be read. The view is then blank, and wholly ignored."""


@dataclass(frozen=True)
class Views(torch.utils.data.Dataset[View]):
    samples: Mapping[int, Sample]
    """The images, by the numbers that they keep throughout a run."""
    classes: Sequence[str]
    input: InputSpec
    augmentation: Augmentation
    seed: int = 0

    def key(self, image: int, visits: int) -> ViewKey:
        """The view to learn from when an image comes up after so many earlier visits. Each is new."""
        return ViewKey(image, 1 + visits + image % 2)

    def scale(self, key: ViewKey) -> float:
        """The fraction of the input size that a view has."""
        scales = self.augmentation.scales
        scale = scales[(key.image + key.number) % len(scales)] if scales and key.number else 1
        if self.augmentation.enlarges:
            return scale
        return min(scale, max(self.samples[key.image].size or ()) / self.input.long_side)

    def rendering(self, key: ViewKey) -> Rendering:
        """View 0 is the image as detection sees it. No other is larger: an enlarged one is cropped."""
        original = self.samples[key.image].size
        augmentation = self.augmentation
        assert original is not None
        scale = self.scale(key)
        plain_size = self.input.size_for(original, zoom=scale)
        if key.number == 0:
            return Rendering(Transform.resize(original, plain_size))
        rng = np.random.default_rng([self.seed, key.image, key.number])
        zoomed = self.input.size_for(original, zoom=scale * augmentation.zoom ** rng.uniform(-1, 1))
        size = Size(*map(min, zoomed, plain_size))
        left, top = (rng.integers(whole - part + 1) for whole, part in zip(zoomed, size, strict=True))
        crop = np.array([left, top, left + size.width, top + size.height], float)
        x1, y1, x2, y2 = clip(rescale(crop, zoomed, original), original).tolist()
        mirrored = augmentation.mirror and key.number % 2 == 1
        factors = 1 + rng.uniform(-augmentation.colour, augmentation.colour, len(_ENHANCERS))
        turns = int(rng.integers(4)) if augmentation.top_down else 0
        transform = Transform((x1, y1, x2, y2), size.turned(turns), mirrored, turns)
        return Rendering(transform, tuple(factors.tolist()))

    def truth(self, key: ViewKey) -> View:
        """A view without its pixels, for which no file is opened."""
        sample = self.samples[key.image]
        transform = self.rendering(key).transform
        objects = transformed(sample.instances(), transform)
        inside = clip(objects.boxes, transform.size)
        is_learned = is_ordinary(sample.objects) & (ratio(area(inside), area(objects.boxes)) >= MIN_VISIBLE)
        objects = replace(objects, boxes=inside)[is_learned]
        ignored = np.concatenate([sample.objects["box"][~is_learned], sample.regions["box"]])
        unverified = None
        if sample.verified is not None:
            unverified = np.array([name not in sample.verified for name in self.classes])
            unverified[objects.labels] = False
        proposals = None if sample.proposals is None else _visible(sample.proposals, transform)
        return View(key, transform.size, Target(objects, _visible(ignored, transform), unverified), proposals)

    def __getitem__(self, key: ViewKey) -> View:
        view = self.truth(key)
        sample = self.samples[key.image]
        transform, enhancements = self.rendering(key)
        try:
            image = read_image(sample.path, pixel_range=self.input.pixel_range)
            if image.size != sample.size:
                raise ImageError(f"{sample.path} has changed its size since training began")
        except ImageError as error:
            return _blank(view, str(error))
        pixels = resampled(image, transform)
        for enhancer, factor in zip(_ENHANCERS, enhancements, strict=False):
            pixels = np.array(enhancer(Image.fromarray(pixels)).enhance(factor))
        return replace(view, pixels=pixels)

    def __getitems__(self, keys: Sequence[ViewKey]) -> list[View]:
        """A whole batch. Without worker processes, threads decode its images side by side."""
        if len(keys) == 1 or torch.utils.data.get_worker_info():
            return [self[key] for key in keys]
        with ThreadPoolExecutor() as pool:
            return list(pool.map(self.__getitem__, keys))


def _visible(boxes: Floats, transform: Transform) -> Floats:
    inside = clip(transform.boxes(boxes), transform.size)
    return inside[area(inside) > 0]


def _blank(view: View, error: str) -> View:
    """A view that teaches nothing. It keeps the batch's place, so that all processes stay in step."""
    everywhere = np.array([[-1e6, -1e6, 1e6, 1e6]])
    pixels = np.zeros((view.size.height, view.size.width, 3), np.uint8)
    return replace(view, target=Target(view.target.objects[:0], everywhere), pixels=pixels, error=error)
