"""DINOv2's blocks, arranged so that ONNX Runtime copies their tokens as seldom as it can."""

import math
from typing import cast

import torch
from torch import Tensor, nn

from frcnn.model.backbones.dinov2 import HEAD_WIDTH, Block, VisionTransformer


def rearrange_blocks(network: nn.Module) -> None:
    """The network then takes only one image at a time."""
    for module in list(network.modules()):
        if isinstance(module, VisionTransformer):
            module.blocks = nn.ModuleList(_OneImageBlock(cast(Block, block)) for block in module.blocks)


class _OneImageBlock(nn.Module):
    def __init__(self, block: Block) -> None:
        super().__init__()
        self.norm1 = block.norm1
        self.norm2 = block.norm2
        # Three layers, since splitting the output of one would copy it.
        qkv = block.attn.qkv
        queries, keys, values = zip(qkv.weight.chunk(3), qkv.bias.chunk(3), strict=True)
        self.queries = _linear(*queries, scale=torch.tensor(1 / math.sqrt(HEAD_WIDTH)))
        self.keys = _linear(*keys)
        self.values = _linear(*values)
        self.projection = _linear(block.attn.proj.weight, block.attn.proj.bias, scale=block.ls1.gamma)
        widening, activation, narrowing = cast(tuple[nn.Linear, nn.GELU, nn.Linear], block.mlp)
        self.mlp = nn.Sequential(
            widening, activation, _linear(narrowing.weight, narrowing.bias, scale=block.ls2.gamma)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.projection(self._attend(self.norm1(tokens)))
        return tokens + self.mlp(self.norm2(tokens))

    def _attend(self, tokens: Tensor) -> Tensor:
        """Without an axis for the batch, ONNX Runtime fuses each permutation into its matrix product."""
        queries, keys, values = (
            layer(tokens).reshape(tokens.shape[1], -1, HEAD_WIDTH)  # [tokens, heads, C]
            for layer in (self.queries, self.keys, self.values)
        )
        weights = (queries.permute(1, 0, 2) @ keys.permute(1, 2, 0)).softmax(dim=-1)
        return (weights @ values.permute(1, 0, 2)).permute(1, 0, 2).reshape(tokens.shape)


def _linear(weight: Tensor, bias: Tensor, scale: Tensor | None = None) -> nn.Linear:
    """A linear layer, into which a factor for all its outputs, or for each, is folded."""
    if scale is not None:
        weight = weight * scale.reshape(-1, 1)
        bias = bias * scale
    layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    layer.weight, layer.bias = (nn.Parameter(tensor.detach().clone(), False) for tensor in (weight, bias))
    return layer
