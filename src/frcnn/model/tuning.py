"""Rewriting a network that has finished learning, so that it gives the same results sooner."""

from collections.abc import Callable

from timm.layers.attention import Attention
from torch import nn

from frcnn.model.layers import FoldedConv
from frcnn.model.winograd import FixedWinograd, suits


def bake_norms(network: nn.Module) -> None:
    """Fold each norm into its convolution once, and not at every pass."""

    def baked(module: nn.Module) -> nn.Module:
        if not isinstance(module, FoldedConv):
            return module
        weight, bias = (nn.Parameter(own.detach(), requires_grad=False) for own in module.folded())
        module.conv.weight, module.conv.bias = weight, bias
        return module.conv

    _replace(network, baked)


def use_winograd(network: nn.Module) -> None:
    _replace(network, lambda own: FixedWinograd(own) if isinstance(own, nn.Conv2d) and suits(own) else own)


def unfuse_attention(network: nn.Module) -> None:
    """Use two plain matrix products, whose memory grows with the square of the number of tokens."""
    for module in network.modules():
        if isinstance(module, Attention):
            vars(module)["fused_attn"] = False  # timm declares it final, for TorchScript


def _replace(network: nn.Module, substitute: Callable[[nn.Module], nn.Module]) -> None:
    for parent in list(network.modules()):
        for name, child in list(parent.named_children()):
            parent.add_module(name, substitute(child))
