"""DINOv2, the default backbone, in plain PyTorch and under timm's parameter names.

timm has the same network, but importing it takes longer than all the rest of detecting in a photo.
"""

from collections import OrderedDict
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from frcnn.config.spec import BackboneSpec
from frcnn.model.backbones.base import Backbone, check_layers, side_by_side
from frcnn.model.ops.int8 import quickest_linear
from frcnn.model.ops.overrides import quickest_attention

WIDTHS_AND_DEPTHS = {
    "vit_small_patch14_dinov2": (384, 12),
    "vit_base_patch14_dinov2": (768, 12),
    "vit_large_patch14_dinov2": (1024, 24),
}
_PATCH = 14
_PRETRAINED_GRID = 37  # patches along each side
_HEAD_WIDTH = 64
_NORM_EPSILON = 1e-6


class Dinov2Backbone(Backbone):
    """Its one map holds the chosen blocks' outputs side by side."""

    def __init__(self, spec: BackboneSpec) -> None:
        super().__init__(spec)
        width, depth = WIDTHS_AND_DEPTHS[spec.architecture]
        check_layers(spec, depth)
        self.body = VisionTransformer(width, spec.layers[-1])
        self._read = spec.layers
        self.channels = [width * len(spec.layers)]
        self.strides = [_PATCH]
        self.pad_to_multiples_of(_PATCH)

    def feature_maps(self, x: Tensor) -> list[Tensor]:
        patches = self.body.patch_embed(x).permute(0, 2, 3, 1)
        tokens = self.body.tokens(patches)
        read = []
        with quickest_attention(x):
            for layer, block in enumerate(self.body.blocks, 1):
                # The first block has outliers, and in 8 bits it would err as much as all the others.
                with quickest_linear() if layer > 1 else nullcontext():
                    tokens = block(tokens)
                if layer in self._read:
                    read.append(tokens[:, 1:].unflatten(1, patches.shape[1:3]))
        return [side_by_side(read)]

    def stage_parameters(self) -> list[list[nn.Parameter]]:
        return [list(block.parameters()) for block in self.body.blocks]


class VisionTransformer(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, 1 + _PRETRAINED_GRID**2, width))
        self.patch_embed = nn.Sequential(OrderedDict(proj=nn.Conv2d(3, width, _PATCH, _PATCH)))
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))

    def tokens(self, patches: Tensor) -> Tensor:
        """The class token and then the [N, H, W, C] patches, each with the embedding of its position."""
        grid = self.pos_embed[:, 1:].unflatten(1, (_PRETRAINED_GRID, _PRETRAINED_GRID)).permute(0, 3, 1, 2)
        positions = F.interpolate(grid, patches.shape[1:3], mode="bicubic", antialias=True)
        class_token = (self.cls_token + self.pos_embed[:, :1]).expand(patches.shape[0], -1, -1)
        return torch.cat([class_token, (patches + positions.permute(0, 2, 3, 1)).flatten(1, 2)], dim=1)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, _NORM_EPSILON)
        self.attn = Attention(width)
        self.ls1 = LayerScale(width)
        self.norm2 = nn.LayerNorm(width, _NORM_EPSILON)
        self.mlp = nn.Sequential(
            OrderedDict(fc1=nn.Linear(width, 4 * width), act=nn.GELU(), fc2=nn.Linear(4 * width, width))
        )
        self.ls2 = LayerScale(width)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.ls1(self.attn(self.norm1(tokens)))
        return tokens + self.ls2(self.mlp(self.norm2(tokens)))


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self._heads = width // _HEAD_WIDTH

    def forward(self, tokens: Tensor) -> Tensor:
        parts = self.qkv(tokens).unflatten(2, (3, self._heads, _HEAD_WIDTH))
        queries, keys, values = parts.permute(2, 0, 3, 1, 4).unbind()  # each [N, heads, tokens, C]
        return self.proj(F.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2))


class LayerScale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.full((width,), 1e-5))

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens * self.gamma
