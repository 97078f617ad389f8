"""The quicker gradients of a mobile network, against PyTorch's own."""

import pytest
import torch
from torch import nn

from frcnn.model.ops.mobile_gradients import MobileGradients


@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (3, 2), (5, 1), (5, 2)])
def test_a_depthwise_block_has_the_gradients_that_it_has_in_float32(kernel, stride):
    torch.manual_seed(0)
    conv = nn.Conv2d(8, 8, kernel, stride, kernel // 2, groups=8)
    x = torch.randn(2, 8, 9, 12, requires_grad=True)

    def gradients():
        y = conv(x)
        gated = y * y.mean((2, 3), keepdim=True).sigmoid()
        return y.dtype, torch.autograd.grad(gated.float().square().sum(), [x, conv.weight, conv.bias])

    _, expected = gradients()
    with torch.autocast("cpu", torch.bfloat16), MobileGradients():
        dtype, found = gradients()
    assert dtype == torch.bfloat16
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() < 0.02 * theirs.norm()
