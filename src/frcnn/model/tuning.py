"""Rewriting a network that has finished learning, so that it gives the same results sooner."""

from collections.abc import Callable

from torch import nn

from frcnn.model.layers import Conv3x3, FoldedConv, FoldedNorm, geometry
from frcnn.model.winograd import FixedWinograd, suits


def bake_norms(network: nn.Module) -> None:
    """Fold each norm into its convolution once, and not at every pass."""

    def baked(module: nn.Module) -> nn.Module:
        if isinstance(module, FoldedConv):
            conv = nn.Conv2d(**geometry(module), device="meta")
            conv.weight, conv.bias = (nn.Parameter(tensor.detach(), False) for tensor in module.folded())
            return conv
        return module.act if isinstance(module, FoldedNorm) else module

    _replace(network, baked)


def use_winograd(network: nn.Module) -> None:
    def substitute(module: nn.Module) -> nn.Module:
        # A subclass, such as one that standardises its weights, may compute something else.
        is_plain = type(module) is nn.Conv2d or isinstance(module, Conv3x3)
        if is_plain and isinstance(module, nn.Conv2d) and module.bias is not None and suits(module):
            return FixedWinograd(module)
        return module

    _replace(network, substitute)


def _replace(network: nn.Module, substitute: Callable[[nn.Module], nn.Module]) -> None:
    for parent in list(network.modules()):
        for name, child in list(parent.named_children()):
            parent.add_module(name, substitute(child))
