"""Attention in blocks, against PyTorch's own kernel."""

import pytest
import torch
import torch.nn.functional as F

from frcnn.model.ops.overrides import Override, blocked_attention


def random_inputs(*shape):
    return torch.randn(3, *shape, generator=torch.Generator().manual_seed(0)).unbind()


@pytest.mark.parametrize("shape", [(1, 1, 1, 4), (2, 3, 50, 8), (2, 5, 1100, 4), (6, 513, 8)])
def test_blocks_give_what_the_fused_kernel_gives(shape):
    inputs = random_inputs(*shape)
    with torch.profiler.profile() as profile, Override(F.scaled_dot_product_attention, blocked_attention):
        found = F.scaled_dot_product_attention(*inputs, attn_mask=None, dropout_p=0.0, is_causal=False)
    assert not any("scaled_dot_product" in event.name for event in profile.events())
    torch.testing.assert_close(found, F.scaled_dot_product_attention(*inputs))


@pytest.mark.parametrize("options", [{"is_causal": True}, {"scale": 2}, {"attn_mask": torch.eye(9).bool()}])
def test_a_mask_or_a_scale_is_not_lost(options):
    inputs = random_inputs(1, 2, 9, 4)
    with Override(F.scaled_dot_product_attention, blocked_attention):
        found = F.scaled_dot_product_attention(*inputs, **options)
    assert torch.equal(found, F.scaled_dot_product_attention(*inputs, **options))
