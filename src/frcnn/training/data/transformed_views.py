"""Views that a program's own transform makes, in place of frcnn's augmentation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from frcnn.data.dataset import Sample
from frcnn.data.images import read_image, resampled
from frcnn.data.objects import is_ordinary
from frcnn.data.targets import GivenObjects
from frcnn.model.batch import Target
from frcnn.structures.boxes import Size, clip, sides
from frcnn.structures.instances import Instances, transformed
from frcnn.structures.shapes import pasted
from frcnn.structures.transform import Transform
from frcnn.training.data.views import View, ViewKey, Views
from frcnn.utils.errors import DatasetError, ImageError, SettingError

UserTransform = Callable[[Any, dict[str, Any]], tuple[Any, Any]]
"""Takes and gives an image and its target, as torchvision's v2 transforms do."""
IGNORED = -1
"""The label of a crowd or an ignored region, since those transforms keep only `labels` in step with boxes."""


@dataclass(frozen=True)
class TransformedViews(Views):
    transform: UserTransform = field(kw_only=True)

    def __getitems__(self, keys: Sequence[ViewKey]) -> list[View]:
        return [self[key] for key in keys]  # not in threads, which would share PyTorch's generator

    def __getitem__(self, key: ViewKey) -> View:
        """View 0, which validation sees, is the image as it is."""
        if key.number == 0:
            return super().__getitem__(key)
        sample = self.samples[key.image]
        try:
            picture = read_image(sample.path, pixel_range=self.input.pixel_range)
        except ImageError:
            return super().__getitem__(key)  # which gives a blank view
        with torch.random.fork_rng(devices=[]):
            seed = np.random.default_rng([self.seed, key.image, key.number]).integers(2**63)
            torch.default_generator.manual_seed(int(seed))
            result = self.transform(*_as_torchvision_pair(picture, sample))
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise SettingError(
                f"the transform must return an image and its target, not {type(result).__name__}"
            )
        picture = read_image(result[0])
        given = GivenObjects.of(result[1], "the transform's target", masks=True)
        is_ignored = np.array([label == IGNORED for label in given.labels], bool)
        labels = [0 if label == IGNORED else label for label in given.labels]
        given = replace(given, labels=labels, marks={"crowd": is_ignored})
        size = Size(*picture.size)
        resize = Transform.resize(size, self.input.size_for(size))
        unverified = self.truth(ViewKey(key.image)).target.unverified
        target = replace(resized_target(given, self.classes, resize), unverified=unverified)
        return View(key, resize.size, target, None, pixels=resampled(picture, resize))


def resized_target(given: GivenObjects, classes: Sequence[str], resize: Transform) -> Target[Any]:
    """A box that a crop has left without an area is dropped, and a crowd becomes an ignored region."""
    records = given.records(classes)
    labels = np.ascontiguousarray(records["label"])
    if given.shapes and given.size != resize.window[2:]:
        raise DatasetError(f"{given.where} has masks of another size than its image")
    # An empty mask stands for an object that has only a box.
    shapes = given.shapes and [shape if shape and any(shape.envelope) else None for shape in given.shapes]
    corners = given.marks.get("corners")
    objects = Instances(given.boxes, np.ones(len(labels)), labels, shapes=shapes or None, corners=corners)
    objects = transformed(objects, resize)
    boxes = clip(objects.boxes, resize.size)
    has_area = sides(boxes).min(axis=1) > 0
    objects = replace(objects, boxes=boxes)
    return Target(objects[has_area & is_ordinary(records)], boxes[has_area & ~is_ordinary(records)])


def _as_torchvision_pair(picture: Image.Image, sample: Sample) -> tuple[Any, dict[str, Any]]:
    from torchvision import tv_tensors  # which the default run does without

    objects = sample.instances()
    boxes = np.concatenate([objects.boxes, sample.regions["box"]], dtype=np.float32)
    labels = np.full(len(boxes), IGNORED)
    labels[: len(objects)] = np.where(is_ordinary(sample.objects), objects.labels, IGNORED)
    target = {
        "boxes": tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=picture.size[::-1]),
        "labels": torch.from_numpy(labels),
    }
    if objects.shapes:
        masks = pasted([*objects.shapes, *[None] * len(sample.regions)], Size(*picture.size))
        target["masks"] = tv_tensors.Mask(masks.view(np.uint8))
    return tv_tensors.Image(picture), target
