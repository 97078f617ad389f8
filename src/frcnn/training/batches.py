"""Batches of features and their truth, computed afresh or taken from the cache."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from frcnn.core.boxes import Size
from frcnn.core.recipe import Augmentation
from frcnn.data.dataset import Sample
from frcnn.model.network import FasterRcnn
from frcnn.model.runtime import Runtime
from frcnn.model.targets import Target
from frcnn.training.cache import FeatureCache
from frcnn.training.views import View, augmented_view, plain_view


class ViewKey(NamedTuple):
    """Names a view for good: the same key always gives the same pixels."""

    sample: Sample
    number: int = 0
    """0 is the image as it is. Odd ones are mirrored."""
    flipped: bool = False
    """Whether its cached features are mirrored."""


@dataclass(frozen=True)
class Batch:
    features: list[Tensor]
    views: Sequence[View]

    @property
    def sizes(self) -> list[Size]:
        return [view.size for view in self.views]

    @property
    def targets(self) -> list[Target]:
        return [view.target.to(self.features[0].device) for view in self.views]


class Batches:
    """Makes batches for a backbone that learns: every view is new, and its features carry gradients."""

    def __init__(
        self, network: FasterRcnn, runtime: Runtime, samples: Sequence[Sample], rule: Augmentation, seed: int
    ) -> None:
        self._network, self._runtime, self._rule, self._seed = network, runtime, rule, seed
        self.number_of = {sample: index for index, sample in enumerate(samples)}
        self.view_counts: dict[int, int] = {}
        """How many views of each image, by its number, are kept and taken in turn."""

    def key(self, sample: Sample, visit: int) -> ViewKey:
        """The view to learn from when an image comes up after `visit` earlier times."""
        return ViewKey(sample, 1 + visit + self.number_of[sample] % 2)

    def make(self, keys: Sequence[ViewKey]) -> Batch:
        with ThreadPoolExecutor() as pool:
            pixels, views = zip(*pool.map(self._render, keys), strict=True)
        return Batch(self._features(_stack(pixels, torch.uint8)), views)

    def _render(self, key: ViewKey) -> tuple[Tensor, View]:
        (sample, number, _), spec = key, self._network.spec.input
        if number == 0:
            pixels, view = plain_view(sample, spec)
        else:
            rng = np.random.default_rng([self._seed, self.number_of[sample], number])
            pixels, view = augmented_view(
                sample, spec, self._rule, rng, mirrored=self._rule.mirror and number % 2 == 1
            )
        if sample.verified is not None:
            unverified = torch.tensor([name not in sample.verified for name in self._network.classes])
            unverified[view.target.labels] = False
            view = replace(view, target=replace(view.target, unverified=unverified))
        return pixels, view

    def _features(self, pixels: Tensor) -> list[Tensor]:
        with self._runtime.autocast():
            return self._network.features(pixels.to(self._runtime.device))


class CachedBatches(Batches):
    """Makes batches for a frozen backbone, which then runs only once on each of a few views of an image."""

    def __init__(
        self,
        network: FasterRcnn,
        runtime: Runtime,
        samples: Sequence[Sample],
        rule: Augmentation,
        seed: int,
        cache: FeatureCache,
    ) -> None:
        super().__init__(network, runtime, samples, rule, seed)
        self._cache = cache
        self._known: dict[ViewKey, tuple[str, View]] = {}
        self._backbone = hashlib.sha256(repr((network.spec.backbone.layers, runtime.dtype)).encode())
        for tensor in (network.pixel_mean, network.pixel_deviation, *network.backbone.state_dict().values()):
            self._backbone.update(tensor.cpu().numpy().tobytes())

    def prepare(self, key: ViewKey) -> bool:
        """Cache a view, and say whether there was room. An image's views must come in order."""
        pixels, view = self._render(key)
        name = self._name(pixels)
        if name not in self._cache and not self._cache.put(name, self._compute(pixels)):
            return False
        self._known[key] = name, view
        self.view_counts[self.number_of[key.sample]] = key.number + 1
        return True

    def key(self, sample: Sample, visit: int) -> ViewKey:
        if count := self.view_counts.get(self.number_of[sample]):
            turn, number = divmod(visit + self.number_of[sample], count)
            return ViewKey(sample, number, self._rule.mirror and self._rule.mirror_features and turn % 2 == 1)
        return super().key(sample, visit)  # it must be computed anyway, so it may as well be new

    def make(self, keys: Sequence[ViewKey]) -> Batch:
        maps, views = zip(*map(self._fetch, keys), strict=True)
        levels = [_stack(level, torch.float32, self._runtime.device) for level in zip(*maps, strict=True)]
        return Batch([level.permute(0, 3, 1, 2) for level in levels], views)

    def _name(self, pixels: Tensor) -> str:
        """A digest of all that features depend on, so that runs can share a cache and none is ever stale."""
        digest = self._backbone.copy()
        digest.update(repr(pixels.shape).encode() + pixels.numpy().tobytes())
        return f"{digest.hexdigest()[:32]}.safetensors"

    def _fetch(self, key: ViewKey) -> tuple[Sequence[Tensor], View]:
        if key.flipped:
            maps, view = self._fetch(key._replace(flipped=False))
            return [own.flip(1) for own in maps], replace(view, target=view.target.mirrored(view.size.width))
        if key.number >= self.view_counts.get(self.number_of[key.sample], 0):
            pixels, view = self._render(key)
            return self._compute(pixels), view
        if key not in self._known:  # as in a resumed run
            pixels, view = self._render(key)
            self._known[key] = self._name(pixels), view
        name, view = self._known[key]
        if (kept := self._cache.get(name)) is None:  # it was lost or damaged
            kept = self._compute(self._render(key)[0])
            self._cache.put(name, kept)
        return kept, view

    @torch.no_grad()
    def _compute(self, pixels: Tensor) -> Sequence[Tensor]:
        return [x[0].permute(1, 2, 0).half().contiguous().cpu() for x in self._features(pixels[None])]


def _stack(items: Sequence[Tensor], dtype: torch.dtype, device: torch.device | None = None) -> Tensor:
    """Stack [H, W, C] tensors, padding with zeros on the right and below."""
    shape = [max(sides) for sides in zip(*(item.shape for item in items), strict=True)]
    stacked = torch.empty(len(items), *shape, dtype=dtype, device=device)
    for slot, item in zip(stacked, items, strict=True):
        if item.shape != slot.shape:
            slot.zero_()
        slot[: item.shape[0], : item.shape[1]] = item
    return stacked
