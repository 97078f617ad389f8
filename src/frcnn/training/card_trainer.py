"""Training on an NVIDIA card: the passes forward and backward are one graph, and a step waits for nothing."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from frcnn.config.spec import ModelSpec
from frcnn.model.batch import Batch, Target
from frcnn.model.fixed_shapes import fixed_shapes
from frcnn.model.graphs import Graphs, runs_in_fixed_shapes
from frcnn.model.head import trainable_parameters
from frcnn.model.runtime import Runtime
from frcnn.structures.boxes import Size
from frcnn.structures.instances import Instances
from frcnn.training.data.views import ViewKey
from frcnn.training.trainer import Trainer

_CANVAS_STEP = (
    112  # pixels; batches are padded to about a multiple of this, so that few graphs serve them all
)
_MIN_OBJECTS = 32  # and their objects to a power of two, from this one on
_UNREAD_STEPS = 16


def suits_card_trainer(model: ModelSpec, runtime: Runtime) -> bool:
    """Branches pick RoIs on the host, and float16 and several processes need its verdict on each step."""
    needs_host = model.head.branch_names or runtime.dtype == torch.float16 or runtime.group.size > 1
    return not needs_host and runs_in_fixed_shapes(runtime.device)


class CardTrainer(Trainer):
    def start_optimiser(self) -> None:
        super().start_optimiser()
        device = self.loader.runtime.device
        self._weights = trainable_parameters(self.network)
        # All graphs write their gradients to this one place, where the optimiser finds them.
        self._gradients = torch.zeros(sum(weight.numel() for weight in self._weights), device=device)
        parts = self._gradients.split([weight.numel() for weight in self._weights])
        for weight, part in zip(self._weights, parts, strict=True):
            weight.grad = part.as_strided(weight.shape, weight.stride())
        self._card_generator = torch.Generator(device)
        self._graphs = Graphs(self._passes, self._card_generator)
        self._names: list[str] = []
        self._unread: list[tuple[Sequence[ViewKey], Tensor]] = []

    def run(self) -> None:
        with self.loader.runtime.selected():
            super().run()

    def step(self, keys: Sequence[ViewKey], batch: Batch) -> None:
        # Seeded from the host's generator, whose state is the one that a checkpoint keeps.
        self._card_generator.manual_seed(int(torch.randint(2**62, (), generator=self.generator)))
        tensors = padded(batch, self.network.backbone.strides, len(self.network.classes))
        (values,) = self._graphs(list(tensors.values()), tuple(tensors))
        self._unread.append((keys, values.clone()))
        self.optimiser.update(self.schedule_progress())
        if len(self._unread) == _UNREAD_STEPS or self.epoch.is_integer():
            self._read_losses()

    def record(self) -> None:
        self._read_losses()
        super().record()

    def _passes(self, tensors: Sequence[Tensor], names: Sequence[str]) -> list[Tensor]:
        """Leave the clipped gradients in their place, and give the losses and the gradients' norm."""
        runtime = self.loader.runtime
        batch = as_batch(dict(zip(names, tensors, strict=True)))
        with fixed_shapes(), runtime.autocast():
            losses = self.network.losses(
                self.with_backbone_maps(batch, self._card_generator), self._card_generator
            )
        self._names = list(losses)
        parts = torch.stack(list(losses.values()))
        with runtime.true_float32():
            gradients = torch.autograd.grad(parts.sum(), self._weights, materialize_grads=True)
        torch._foreach_copy_([weight.grad for weight in self._weights], gradients)  # type: ignore[misc]
        norm = self._gradients.norm()
        values = torch.cat([parts.detach(), norm[None]])
        clipping = ((self.recipe.max_grad_norm or math.inf) / (norm + 1e-6)).clamp(max=1)
        # The host does not know yet if the step was bad, so its update goes ahead, with gradients of 0.
        self._gradients.nan_to_num_().mul_(clipping.where(values.isfinite().all(), 0))
        return [values]

    def _read_losses(self) -> None:
        unread = self._unread
        self._unread = []
        rows = torch.stack([values for _, values in unread]).tolist() if unread else []
        for (keys, _), row in zip(unread, rows, strict=True):
            self.take_losses(
                keys, dict(zip(self._names, row, strict=False)) if math.isfinite(sum(row)) else None
            )


def padded(batch: Batch, strides: Sequence[int], class_count: int) -> dict[str, Tensor]:
    """A batch as a few tensors, in one of a few shapes."""
    step = max(strides) * math.ceil(_CANVAS_STEP / max(strides))
    extents = [max(sides) for sides in zip(*batch.sizes, strict=True)]
    if batch.features is not None:  # which a backbone may have padded further
        extents = [
            max(side, cells * strides[0])
            for side, cells in zip(extents, batch.features[0].shape[:1:-1], strict=True)
        ]
    width, height = (step * math.ceil(side / step) for side in extents)
    targets = batch.targets
    tensors = {
        "limits": batch.limits,
        "boxes": _in_rows([target.objects.boxes for target in targets]),
        "labels": _in_rows([target.objects.labels for target in targets]),
        "ignored": _in_rows([target.ignored for target in targets]),
    }
    if any(target.unverified is not None for target in targets):
        none = batch.limits.new_zeros(class_count, dtype=torch.bool)
        tensors["unverified"] = torch.stack([none if t.unverified is None else t.unverified for t in targets])
    if (pixels := batch.pixels) is not None:
        tensors["pixels"] = F.pad(pixels, (0, 0, 0, width - pixels.shape[2], 0, height - pixels.shape[1]))
    for number, (level, stride) in enumerate(zip(batch.features or (), strides, strict=False)):
        padding = 0, width // stride - level.shape[3], 0, height // stride - level.shape[2]
        tensors[f"features {number}"] = F.pad(level, padding)
    return tensors


def as_batch(tensors: dict[str, Tensor]) -> Batch:
    """The inverse of `padded`. Only the batch's `limits` know the images' sizes."""
    limits = tensors["limits"]
    unverified = tensors.get("unverified", [None] * len(limits))
    columns = zip(tensors["boxes"], tensors["labels"], tensors["ignored"], unverified, strict=True)
    targets = [Target(Instances(boxes, boxes[:, 0], labels), *rest) for boxes, labels, *rest in columns]
    features = [tensor for name, tensor in tensors.items() if name.startswith("features")]
    return Batch([Size(0, 0)] * len(limits), tensors.get("pixels"), features or None, (), targets, limits)


def _in_rows(columns: list[Tensor]) -> Tensor:
    """Stack the images' objects, with zeros after them."""
    count = max(2 ** (max(map(len, columns)) - 1).bit_length(), _MIN_OBJECTS)
    longest = columns[0].new_zeros(count, *columns[0].shape[1:])
    return pad_sequence([*columns, longest], batch_first=True)[:-1]
