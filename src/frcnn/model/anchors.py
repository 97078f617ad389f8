"""The anchors of every feature level."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from frcnn.config.anchors import anchor_shapes
from frcnn.config.two_stage_spec import AnchorSpec
from frcnn.structures.boxes import Size


class AnchorGenerator(nn.Module):
    shapes: Tensor  # [levels, A, 4]

    def __init__(self, spec: AnchorSpec, strides: Sequence[int]) -> None:
        super().__init__()
        self.spec = spec
        self.strides = strides
        shapes = [anchor_shapes(sizes, spec.ratios, spec.rounding).tolist() for sizes in spec.sizes]
        self.register_buffer("shapes", torch.tensor(shapes), persistent=False)
        self.per_cell = len(shapes[0])

    def forward(self, levels: Sequence[Tensor]) -> list[Tensor]:
        """Each level's [H * W * A, 4] anchors."""
        grids = []
        input_height, input_width = (side * self.strides[0] for side in levels[0].shape[2:])
        for shapes, level, stride in zip(self.shapes, levels, self.strides, strict=True):
            height, width = level.shape[2:]
            steps = Size(stride, stride)
            if self.spec.spans_input:
                steps = Size(input_width // width, input_height // height)
            grids.append(anchor_grid(shapes, height, width, steps, self.spec.offset))
        return grids


def anchor_grid(shapes: Tensor, height: int, width: int, steps: Size, offset: float = 0.5) -> Tensor:
    """[A, 4] shapes placed in every cell: [H * W * A, 4]."""
    xs = (torch.arange(width, device=shapes.device) + float(offset)) * steps.width
    ys = (torch.arange(height, device=shapes.device) + float(offset)) * steps.height
    x, y = torch.meshgrid(xs, ys, indexing="xy")
    return (torch.stack([x, y, x, y], dim=-1)[:, :, None] + shapes).reshape(-1, 4)


def by_anchor(x: Tensor, values: int) -> Tensor:
    """A layer's [N, A * V, H, W] outputs in the order of the anchors: [N, H * W * A, V]."""
    return x.permute(0, 2, 3, 1).reshape(x.shape[0], -1, values)
