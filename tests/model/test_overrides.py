"""Attention in blocks and depthwise gradients in float32, against PyTorch's own."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from frcnn.model.ops.overrides import Overrides, blocked_attention, quickest_gradients


def random_inputs(*shape):
    return torch.randn(3, *shape, generator=torch.Generator().manual_seed(0)).unbind()


@pytest.mark.parametrize("shape", [(1, 1, 1, 4), (2, 3, 50, 8), (2, 5, 1100, 4), (6, 513, 8)])
def test_blocks_give_what_the_fused_kernel_gives(shape):
    inputs = random_inputs(*shape)
    with torch.profiler.profile() as profile, Overrides({F.scaled_dot_product_attention: blocked_attention}):
        found = F.scaled_dot_product_attention(*inputs, attn_mask=None, dropout_p=0.0, is_causal=False)
    assert not any("scaled_dot_product" in event.name for event in profile.events())
    torch.testing.assert_close(found, F.scaled_dot_product_attention(*inputs))


@pytest.mark.parametrize("options", [{"is_causal": True}, {"scale": 2}, {"attn_mask": torch.eye(9).bool()}])
def test_a_mask_or_a_scale_is_not_lost(options):
    inputs = random_inputs(1, 2, 9, 4)
    with Overrides({F.scaled_dot_product_attention: blocked_attention}):
        found = F.scaled_dot_product_attention(*inputs, **options)
    assert torch.equal(found, F.scaled_dot_product_attention(*inputs, **options))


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
    with torch.autocast("cpu", torch.bfloat16), quickest_gradients(x):
        dtype, found = gradients()
    assert dtype == torch.bfloat16
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() < 0.02 * theirs.norm()
