"""A network as an ordinary `nn.Module`, for a program's own training loop."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, overload

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from frcnn.data.targets import GivenObjects
from frcnn.inference.backend import Selection
from frcnn.inference.detector import in_original
from frcnn.model.batch import Batch
from frcnn.model.head import Losses
from frcnn.model.network import Network
from frcnn.model.torch_backend import to_arrays
from frcnn.structures.boxes import Size
from frcnn.structures.instances import Instances
from frcnn.structures.shapes import pasted
from frcnn.structures.transform import Transform
from frcnn.training.data.collation import collate_targets
from frcnn.training.data.transformed_views import resized_target
from frcnn.utils.arguments import explains_arguments
from frcnn.utils.errors import ImageError, SettingError, TrainingError
from frcnn.utils.files import PathLike
from frcnn.utils.outputs import guard_outputs, model_file_named
from frcnn.weights.model_file import is_model_file, save_model

Results = list[dict[str, Tensor]]
_MAX_OVERSHOOT = 0.25  # which resizing or noise can cause, and is far less than normalising does


class DetectionModule(nn.Module):
    """A detector in torchvision's conventions, but with labels from 0. `frcnn.torch_module` makes one.

    Images are [3, H, W] RGB floats from 0 to 1, of any sizes. Boxes are x1, y1, x2, y2 in their pixels.
    """

    score_threshold = 0.05
    max_detections = 100
    """These two are torchvision's defaults, and may be changed on a module."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    @property
    def classes(self) -> tuple[str, ...]:
        return self.network.classes

    def train(self, mode: bool = True) -> Self:
        """Batch norms stay frozen, and only `losses` uses dropout, so the mode changes no result."""
        self.training = mode
        return self

    @overload
    def forward(self, images: Iterable[Tensor], targets: None = None) -> Results: ...
    @overload
    def forward(self, images: Iterable[Tensor], targets: Iterable[Mapping[str, Any]]) -> Losses: ...
    @explains_arguments
    def forward(
        self, images: Iterable[Tensor], targets: Iterable[Mapping[str, Any]] | None = None
    ) -> Results | Losses:
        """Each image's `boxes`, `scores` and `labels`. With targets it gives the losses, as DDP needs."""
        if targets is not None:
            return self.losses(images, targets)
        images = _checked(images)
        # Padding would make an image's results depend on its company.
        batches = [images] if len({image.shape for image in images}) == 1 else [[one] for one in images]
        return [results for batch in batches for results in self._results(batch)]

    @explains_arguments
    def losses(self, images: Iterable[Tensor], targets: Iterable[Mapping[str, Any]]) -> Losses:
        """The scalars whose sum training minimises. A target has `boxes`, `labels`, and perhaps `masks`."""
        images = _checked(images)
        if isinstance(targets, Mapping) or len(targets := list(targets)) != len(images) or not images:
            raise SettingError(f"give a list of targets, with one for each of the {len(images)} images")
        if self.network.spec.head.keypoint_head.enabled:
            raise SettingError("a module cannot learn keypoints; train such a model with frcnn.train")
        pixels, resizes = self._resized(images)
        wants_masks = self.network.spec.head.mask_head.enabled
        truth = []
        for index, (target, resize) in enumerate(zip(targets, resizes, strict=True)):
            given = GivenObjects.of(target, f"targets[{index}]", masks=wants_masks)
            truth.append(resized_target(given, self.classes, resize))
        sizes = [resize.size for resize in resizes]
        batch = Batch(sizes, pixels, targets=collate_targets(truth, pixels.device))
        return self.network.losses(batch, torch.default_generator)

    @explains_arguments
    def save(self, path: PathLike) -> None:
        """Write a model file, which `frcnn.load` opens. It replaces only another such file."""
        path = model_file_named(path, ".safetensors")
        if not all(weight.isfinite().all() for weight in self.parameters()):
            raise TrainingError(f"{path} was not written, since some weights are not finite")
        guard_outputs([path], may_replace=is_model_file)
        save_model(self.network, path)

    def _resized(self, images: Sequence[Tensor]) -> tuple[Tensor, list[Transform]]:
        """The network's [N, H, W, 3] pixels from 0 to 255, padded on the right and below."""
        spec = self.network.spec.input
        device = next(self.parameters()).device
        sizes = [Size(image.shape[2], image.shape[1]) for image in images]
        resizes = [Transform.resize(size, spec.size_for(size)) for size in sizes]
        width, height = np.max([resize.size for resize in resizes], axis=0).tolist()
        padded = []
        for image, resize in zip(images, resizes, strict=True):
            size = resize.size
            pixels = image[None].to(device, torch.float32)
            pixels = F.interpolate(pixels, size[::-1], mode="bilinear", antialias=spec.antialias)
            padded.append(F.pad(pixels, (0, width - size.width, 0, height - size.height)))
        return 255 * torch.cat(padded).permute(0, 2, 3, 1).contiguous(), resizes

    @torch.no_grad()
    def _results(self, images: Sequence[Tensor]) -> Results:
        """The images are all of one size."""
        pixels, resizes = self._resized(images)
        size = Size(images[0].shape[2], images[0].shape[1])
        selection = Selection(self.score_threshold, self.max_detections)
        predicted = self.network.predict(Batch.of_pixels(pixels), selection)
        return [_as_tensors(found, resizes[0], size) for found in predicted]


def _as_tensors(found: Instances[Tensor], resize: Transform, size: Size) -> dict[str, Tensor]:
    columns = in_original(to_arrays(found), resize, size).columns()
    if (shapes := columns.pop("shapes", None)) is not None:
        columns["masks"] = pasted(shapes, size)[:, None]
    return {name: torch.from_numpy(column).to(found.boxes.device) for name, column in columns.items()}


def _checked(images: Iterable[Tensor]) -> list[Tensor]:
    if isinstance(images, Tensor) and images.ndim == 3:
        raise ImageError("give a list of images, or a batch of them; for one alone, write [image]")
    images = list(images)
    for index, image in enumerate(images):
        if not (isinstance(image, Tensor) and image.ndim == 3 and len(image) == 3 and image.numel()):
            given = list(image.shape) if isinstance(image, Tensor) else type(image).__name__
            raise ImageError(f"images[{index}] must be a tensor of the shape [3, height, width], not {given}")
        low, high = torch.stack(image.detach().aminmax()).tolist()
        if not (image.is_floating_point() and low >= -_MAX_OVERSHOOT and high <= 1 + _MAX_OVERSHOOT):
            raise ImageError(
                f"images[{index}] must be floats from 0 to 1, not {image.dtype} from {low:.3g} to {high:.3g}"
                "; scale it, and leave normalising to the module"
            )
    return images
