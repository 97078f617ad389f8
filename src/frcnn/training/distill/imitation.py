"""Feature distillation: the student's maps learn to hold what the teacher's hold."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from frcnn.model.torch_backend import TorchBackend
from frcnn.structures.boxes import Size
from frcnn.structures.transform import Transform
from frcnn.training.data.views import ViewKey, Views

_STRIDE = 16  # the levels that are nearest to it are compared
_MAX_CACHED_BYTES = 10**9
_MEMORY = 0.9  # the weight of earlier steps in the fit
_RIDGE = 1e-3


class Imitation:
    """The teacher runs once on each image. Its map is then cropped and mirrored like each of the views."""

    def __init__(self, teacher: TorchBackend, views: Views, weight: float) -> None:
        self._teacher = teacher
        self._views = views
        self._teachers_views = replace(views, input=teacher.input)
        self._maps: dict[int, Tensor] = {}
        self._weight = weight
        self._cached_bytes = 0
        # A mirrored map still says left where its picture now shows right, so it needs a fit of its own.
        self._fits = {False: _LinearFit(), True: _LinearFit()}

    def loss(self, levels: Sequence[Tensor], strides: Sequence[int], keys: Sequence[ViewKey]) -> Tensor:
        """How much of the teacher's features a linear function of the student's leaves out."""
        index = _nearest_level(strides)
        level = levels[index].float()
        stride = strides[index]
        # A pseudo-labelled image has had the teacher's time already, and brings its output as labels.
        images = [image for image, key in enumerate(keys) if not self._views.samples[key.image].is_pseudo]
        if not images:
            return level.new_zeros(())
        cells = level.permute(0, 2, 3, 1).unbind()
        students = defaultdict(list)
        teachers = defaultdict(list)
        with torch.autocast(level.device.type, enabled=False):
            for image in images:
                key = keys[image]
                transform = self._views.rendering(key).transform
                transform = replace(transform, mirrored=transform.mirrored != key.flipped)
                columns, rows = (max(side // stride, 1) for side in transform.size)
                students[transform.mirrored].append(cells[image][:rows, :columns].flatten(0, 1))
                teachers[transform.mirrored].append(self._target(key.image, transform, Size(columns, rows)))
            errors = [
                len(parts) * self._fits[mirrored].error(torch.cat(parts), torch.cat(teachers[mirrored]))
                for mirrored, parts in students.items()
            ]
        return self._weight * torch.stack(errors).sum() / len(images)

    def _target(self, image: int, transform: Transform, grid: Size) -> Tensor:
        """The teacher's [cells, C] features at the centres of a view's cells."""
        original = self._views.samples[image].size
        assert original is not None
        x1, y1, x2, y2 = transform.window
        if transform.mirrored:
            x1, x2 = x2, x1
        width, height = original
        level = self._map(image).float()
        window = [
            [(x2 - x1) / width, 0, (x1 + x2) / width - 1],
            [0, (y2 - y1) / height, (y1 + y2) / height - 1],
        ]
        points = F.affine_grid(
            level.new_tensor([window]), [1, 1, grid.height, grid.width], align_corners=False
        )
        sampled = F.grid_sample(level[None], points, padding_mode="border", align_corners=False)
        return sampled[0].flatten(1).T

    def _map(self, image: int) -> Tensor:
        if image in self._maps:
            return self._maps[image]
        teacher = self._teacher
        view = self._teachers_views[ViewKey(image)]
        assert view.pixels is not None
        with torch.no_grad(), teacher.runtime.autocast():
            levels = teacher.network.feature_maps(teacher.batch(view.pixels[None])).levels
        strides = teacher.network.neck.strides
        index = _nearest_level(strides)
        columns, rows = (max(side // strides[index], 1) for side in view.size)
        level = levels[index][0, :, :rows, :columns].float()
        level = (level / level.square().mean().sqrt().clamp(min=1e-6)).half()
        if self._cached_bytes < _MAX_CACHED_BYTES:
            self._maps[image] = level
            self._cached_bytes = self._cached_bytes + level.nbytes
        return level


def _nearest_level(strides: Sequence[int]) -> int:
    return min(range(len(strides)), key=lambda index: abs(strides[index] - _STRIDE))


class _LinearFit:
    """Least squares over the last steps. It takes the place of an adapter that would have to be trained."""

    def __init__(self) -> None:
        self._gram: Tensor | float = 0
        self._cross: Tensor | float = 0

    def error(self, inputs: Tensor, targets: Tensor) -> Tensor:
        inputs = F.pad(F.layer_norm(inputs, inputs.shape[1:]), (0, 1), value=1)
        with torch.no_grad():
            gram = _MEMORY * self._gram + inputs.T @ inputs / len(inputs)
            cross = _MEMORY * self._cross + inputs.T @ targets / len(inputs)
            is_finite = (gram.sum() + cross.sum()).isfinite()  # a step that is skipped must leave no trace
            self._gram = gram.where(is_finite, self._gram)
            self._cross = cross.where(is_finite, self._cross)
            weights = torch.linalg.solve_ex(
                gram + _RIDGE * torch.eye(len(gram), device=gram.device), cross
            ).result
        return F.mse_loss(inputs @ weights, targets)
