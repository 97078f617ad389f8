"""Detecting on an NVIDIA card: images are resized there, and the host waits once for a batch's boxes."""

import os
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from frcnn.config.spec import PixelRange
from frcnn.data.images import ImageSource, cropped
from frcnn.inference.backend import Selection
from frcnn.inference.feeder import Feeder
from frcnn.model.batch import Batch
from frcnn.model.boxes import area
from frcnn.model.fixed_shapes import fixed_shapes
from frcnn.model.graphs import Graphs
from frcnn.model.head import FeatureMaps
from frcnn.model.network import Network
from frcnn.model.runtime import Runtime
from frcnn.structures.boxes import Size
from frcnn.structures.instances import Instances
from frcnn.structures.transform import Transform

_MAX_DECODERS = 16
_MAX_SHRINKING = 6  # from here on Pillow first drops whole pixels, which is quicker than their upload


class _OnCard(NamedTuple):
    """An image that was given as a tensor on a card."""

    pixels: Tensor  # [H, W, 3]

    @property
    def size(self) -> Size:
        return Size(self.pixels.shape[1], self.pixels.shape[0])


class CardFeeder(Feeder):
    def __init__(self, network: Network, runtime: Runtime) -> None:
        super().__init__(network.spec.input)
        self.decoders = min(os.cpu_count() or 1, _MAX_DECODERS)
        self._backbone = network.backbone
        self._runtime = runtime

    def selected(self) -> AbstractContextManager[object]:
        return self._runtime.selected()

    def read(self, source: ImageSource, bgr: bool, pixel_range: PixelRange | None) -> Any:
        if isinstance(source, Tensor) and source.device.type == self._runtime.device.type:
            pixels = source.permute(1, 2, 0) if source.ndim == 3 and len(source) in (1, 3, 4) else source
            if pixels.dtype == torch.uint8 and pixels.shape[2:] == (3,) and pixels.numel():
                with self.selected():
                    return _OnCard(pixels.flip(2) if bgr else pixels)
        return super().read(source, bgr, pixel_range)

    def resized(self, picture: Any, transform: Transform) -> Tensor:
        left, top, right, bottom = map(round, transform.window)
        width, height = transform.size
        if isinstance(picture, _OnCard):
            pixels = picture.pixels[top:bottom, left:right].to(self._runtime.device)
        elif self.spec.antialias and (right - left >= _MAX_SHRINKING * width):
            return self._runtime.upload(torch.from_numpy(super().resized(picture, transform)))
        else:
            pixels = self._runtime.upload(torch.from_numpy(np.array(cropped(picture, transform.window))))
        planes = pixels.permute(2, 0, 1)[None].float()
        planes = F.interpolate(planes, (height, width), mode="bilinear", antialias=self.spec.antialias)
        return (planes.round_() if self.spec.antialias else planes)[0].permute(
            1, 2, 0
        )  # as Pillow's bytes are

    def canvas(self, size: Size) -> Size:
        """The backbone would pad an input to this by itself, so its neighbours change nothing."""
        divisor = self._backbone.pad_size_divisor
        return Size(*(-(-side // divisor) * divisor for side in size))

    def stacked(self, inputs: Sequence[Tensor]) -> Batch:
        sizes = [Size(pixels.shape[1], pixels.shape[0]) for pixels in inputs]
        width, height = self.canvas(sizes[0])
        stacked = self._backbone.pixel_mean.repeat(
            len(inputs), height, width, 1
        )  # which is 0 once normalised
        for slot, pixels in zip(stacked, inputs, strict=True):
            slot[: pixels.shape[0], : pixels.shape[1]] = pixels
        limits = self._runtime.upload(torch.tensor([(*size, *size) for size in sizes], dtype=torch.float32))
        return Batch(sizes, stacked, limits=limits)


class FixedShapeDetection:
    """`Network.predict` in fixed shapes. Branches such as masks run afterwards, on the boxes found."""

    def __init__(self, network: Network, runtime: Runtime) -> None:
        self._network = network
        self._runtime = runtime
        self._graphs = Graphs(self._boxes)
        self._lock = threading.Lock()  # a graph has one place for its inputs

    def __call__(self, batch: Batch, selection: Selection) -> list[Instances[Tensor]] | None:
        """Each image's detections, or None if an image has more than there is room for."""
        assert batch.pixels is not None
        network = self._network
        count = len(batch)
        raw = network.raw_selection(selection).thresholds(len(network.classes))
        thresholds = self._runtime.upload(torch.tensor(raw, dtype=torch.float32))
        with_branches = any(selection.max_masks or name != "mask_head" for name in network.head.branches)
        # The last image is repeated up to a power of two, so that few graphs serve all batches.
        spares = 2 ** (count - 1).bit_length() - count
        tensors = [_with_spares(batch.pixels, spares), _with_spares(batch.limits, spares), thresholds]
        with self._lock, torch.no_grad(), self._runtime.selected():
            table, *maps = self._graphs(
                tensors, network.head.for_boxes(selection).max_detections, with_branches
            )
            on_host = table.cpu()  # the one wait
            if on_host[0, 0, -1]:
                return None
            found = [
                Instances(rows[:, :4], rows[:, 4], rows[:, 5].long())[area(rows) > 0]
                for rows in on_host[:count]
            ]
            if not with_branches:
                return found
            maps = [level[:count] for level in maps]
            backbone_count = len(network.backbone.strides)
            on_card = [image.converted(self._runtime.upload) for image in found]
            with self._runtime.autocast():
                return network.head.with_branches(
                    FeatureMaps(batch, maps[:backbone_count], maps[backbone_count:]), on_card, selection
                )

    def _boxes(self, tensors: Sequence[Tensor], max_detections: int, with_maps: bool) -> list[Tensor]:
        """An [N, D, 7] table of boxes, scores, labels and a flag for overflow, and perhaps the maps."""
        pixels, limits, thresholds = tensors
        network = self._network
        with fixed_shapes() as overflows, self._runtime.autocast():
            maps = network.feature_maps(replace(Batch.of_pixels(pixels), limits=limits))
            found = network.head.predict_boxes(maps, Selection(thresholds, max_detections))  # type: ignore[arg-type]
        boxes = torch.stack([image.boxes for image in found])
        scores = network.calibration(torch.stack([image.scores for image in found]))
        labels = torch.stack([image.labels for image in found])
        has_overflowed = torch.stack([*overflows, boxes.new_zeros((), dtype=torch.bool)]).any()
        columns = torch.stack([scores, labels.float(), has_overflowed.float().expand_as(scores)], dim=2)
        return [torch.cat([boxes, columns], dim=2), *((*maps.backbone, *maps.levels) if with_maps else ())]


def _with_spares(rows: Tensor, count: int) -> Tensor:
    return torch.cat([rows, *[rows[-1:]] * count]) if count else rows
