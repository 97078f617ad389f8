"""A frozen transformer's linear layers in 8 bits, which a processor with AVX2 multiplies twice as quickly.

Each row of the weights and each token has its own scale, so nothing is calibrated, and no image's result
depends on its batch.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from frcnn.model.ops.overrides import Overrides

_MAX_WEIGHT = 63  # seven bits, since AVX2 adds two products in sixteen
_MAX_VALUE = 127
_ZERO_POINT = 128  # oneDNN takes unsigned values
_TINY = 1e-20


class _Packed(NamedTuple):
    version: int
    values: Tensor
    scales: Tensor
    zero_points: Tensor


_is_allowed = ContextVar("int8", default=False)
_packed = WeakTensorKeyDictionary()  # beside the network, which can then still be copied and saved


def has_int8() -> bool:
    """oneDNN's kernels are quick only on x86."""
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


@contextmanager
def allowing_int8(is_allowed: bool) -> Iterator[None]:
    token = _is_allowed.set(is_allowed)
    try:
        yield
    finally:
        _is_allowed.reset(token)


def quickest_linear() -> AbstractContextManager[object]:
    """The context for layers that are known to keep their accuracy in 8 bits."""
    return Overrides({F.linear: int8_linear}) if _is_allowed.get() else nullcontext()


def int8_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if x.requires_grad or weight.requires_grad:
        _packed.pop(weight, None)  # since a fused optimiser changes it without raising its version
        return F.linear(x, weight, bias)
    steps = _steps(x, _MAX_VALUE)
    # Converting truncates, so a half is added. It is five times as quick by way of int16.
    values = torch.addcdiv(x.new_tensor(_ZERO_POINT + 0.5), x, steps).short().byte()
    products = torch.ops.onednn.qlinear_pointwise(
        values, 1.0, _ZERO_POINT, *_pack(weight)[1:], None, 1.0, 0, torch.float32, "none", [], ""
    )
    return products.mul_(steps) if bias is None else torch.addcmul(bias, products, steps, out=products)


def _steps(rows: Tensor, limit: int) -> Tensor:
    """What one unit stands for in each row, whose largest magnitude becomes `limit`."""
    largest = torch.maximum(rows.amax(dim=-1, keepdim=True), -rows.amin(dim=-1, keepdim=True))
    return largest.clamp_(min=_TINY) / limit


def _pack(weight: Tensor) -> _Packed:
    version = 0 if weight.is_inference() else weight._version  # which counts its changes
    if weight not in _packed or _packed[weight].version != version:
        steps = _steps(weight, _MAX_WEIGHT)
        values = torch.ops.onednn.qlinear_prepack((weight / steps).round_().short().char(), None)
        _packed[weight] = _Packed(version, values, steps[:, 0], torch.zeros(len(weight), dtype=torch.long))
    return _packed[weight]
