"""Views for a frozen backbone, which then runs only once on each of a few views of an image."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import PIL
import torch.utils.data
from numpy.typing import NDArray

from frcnn.config.spec import BackboneSpec
from frcnn.model.batch import Target
from frcnn.model.network import Network
from frcnn.model.runtime import Runtime
from frcnn.structures.boxes import Size
from frcnn.structures.instances import transformed
from frcnn.structures.transform import Transform
from frcnn.training.data.cache import FeatureCache, Features
from frcnn.training.data.views import View, ViewKey, Views
from frcnn.weights.hub import sha256_of

_RENDERING_VERSION = 2
"""Raise this when the same file and view come to give other pixels, so that no shared cache goes stale."""


class CachedViews(torch.utils.data.Dataset[View]):
    """Wraps `Views`, and gives a view's features in place of its pixels wherever the cache has them."""

    def __init__(self, views: Views, cache: FeatureCache, network: Network, runtime: Runtime) -> None:
        self.views = views
        self.cache = cache
        self.counts: dict[int, int] = {}
        """How many views of each image are kept and taken in turn."""
        self._strides = network.backbone.strides
        self._backbone_digest = _digest_of_backbone(network, runtime)
        self._keeps_pixels = network.head.reads_pixels
        self._file_digests: dict[Path, str] = {}

    def key(self, image: int, visits: int) -> ViewKey:
        if not (count := self.counts.get(image)):
            return self.views.key(image, visits)  # it must be computed anyway, so it may as well be new
        turn, number = divmod(visits + image, count)
        augmentation = self.views.augmentation
        return ViewKey(image, number, augmentation.mirror and augmentation.mirror_features and turn % 2 == 1)

    def is_kept(self, key: ViewKey) -> bool:
        return key.number < self.counts.get(key.image, 0)

    def name(self, key: ViewKey) -> str:
        """A digest of all that a view's features depend on, so that runs can share a cache."""
        path = self.views.samples[key.image].path
        if path not in self._file_digests:
            with suppress(OSError):  # which is reported when the image is decoded
                self._file_digests[path] = sha256_of(path)
        pixels = self._file_digests.get(path), self.views.input.pixel_range, self.views.rendering(key)
        facts = self._backbone_digest, pixels
        return f"{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}.safetensors"

    def put(self, view: View) -> bool:
        """Keep a view whose features are computed, and say whether there was room."""
        pixels = [] if view.pixels is None else [np.ascontiguousarray(view.pixels)]
        return self.cache.put(self.name(view.key), [*(view.features or ()), *pixels])

    def __getitems__(self, keys: Sequence[ViewKey]) -> list[View]:
        cached = {key: self.cache.get(self.name(key)) for key in keys if self.is_kept(key)}
        missing = [key for key in keys if cached.get(key) is None]
        decoded = dict(zip(missing, self.views.__getitems__(missing) if missing else (), strict=True))
        return [decoded.get(key) or self._restored(key, cached[key] or ()) for key in keys]

    def _restored(self, key: ViewKey, arrays: Features) -> View:
        if self._keeps_pixels:
            return replace(self.views.truth(key), features=arrays[:-1], pixels=arrays[-1])
        return replace(self.views.truth(key), features=arrays)

    def as_asked(self, view: View) -> View:
        """The view, with its features and its ground truth mirrored if its key asks for that."""
        if not view.key.flipped or view.features is None:
            return view
        # The maps may cover more than the image, by its padding, and it is their width that flips.
        levels = list(zip(view.features, self._strides, strict=True))
        size = Size(max(level.shape[1] * stride for level, stride in levels), view.size.height)
        mirror = Transform.mirror(size)
        target = view.target
        return replace(
            view,
            size=size,
            pixels=None if view.pixels is None else _mirrored(view.pixels, size.width),
            features=[_mirrored(level, size.width // stride) for level, stride in levels],
            target=Target(
                transformed(target.objects, mirror), mirror.boxes(target.ignored), target.unverified
            ),
            proposals=None if view.proposals is None else mirror.boxes(view.proposals),
        )


def _mirrored(array: NDArray[Any], width: int) -> NDArray[Any]:
    """An [H, W, C] array, padded or cut on the right to this width and then flipped."""
    array = array[:, :width]
    return np.pad(array, ((0, 0), (0, width - array.shape[1]), (0, 0)))[:, ::-1].copy()


def _digest_of_backbone(network: Network, runtime: Runtime) -> str:
    # The whole specification counts, so that no new field can be forgotten here. Only the weights' source
    # does not, since the weights themselves do.
    fields = msgspec.to_builtins(network.spec.backbone) | {"weights": ""}
    spec = msgspec.convert(fields, BackboneSpec)  # which makes a default of 1 the 1.0 that a file gives
    facts = spec, network.backbone.pad_size_divisor, runtime.dtype, PIL.__version__, _RENDERING_VERSION
    digest = hashlib.sha256(repr((facts, network.head.reads_pixels, runtime.int8)).encode())
    for tensor in network.backbone.state_dict().values():
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()
