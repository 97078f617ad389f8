"""A frozen transformer in 8 bits."""

import copy

import pytest
import torch
import torch.nn.functional as F

import frcnn
from frcnn.api.conversion import SAMPLE_PHOTO
from frcnn.model.ops.int8 import has_int8, int8_linear
from frcnn.structures.boxes import iou

pytestmark = pytest.mark.skipif(not has_int8(), reason="it needs x86 with AVX2")


def relative_errors(found, wanted):
    return (found - wanted).norm(dim=-1) / wanted.norm(dim=-1)


@pytest.mark.parametrize("seed", range(5))
def test_every_token_keeps_its_precision_whatever_the_others_are(seed):
    torch.manual_seed(seed)
    weight = torch.randn(96, 64) * torch.logspace(-1, 1, 96)[:, None]
    x = torch.randn(2, 9, 64) * torch.logspace(-3, 3, 9)[:, None]
    found = int8_linear(x, weight)
    # Rounding errs by a step over the root of 12, and the largest of 64 values is about 2.6 deviations.
    assert relative_errors(found, F.linear(x, weight)).max() < 2 * 2.6 / 63 / 12**0.5
    assert torch.equal(int8_linear(x[1:, 4:5], weight), found[1:, 4:5])


def test_the_largest_values_do_not_overflow_and_zeros_give_the_bias():
    x = torch.stack([torch.ones(64), -torch.ones(64), torch.zeros(64)])
    found = int8_linear(x, torch.ones(1, 64), torch.tensor([0.5]))
    assert found[:, 0].tolist() == pytest.approx([64.5, -63.5, 0.5])


def test_a_layer_that_learns_is_exact_and_one_that_has_changed_is_packed_again():
    torch.manual_seed(0)
    layer = torch.nn.Linear(64, 32, bias=False).requires_grad_(False)
    x = torch.randn(5, 64)
    int8_linear(x, layer.weight)
    assert torch.equal(int8_linear(x, layer.weight.requires_grad_()), layer(x))
    layer(x).sum().backward()
    torch.optim.AdamW(layer.parameters(), 1, fused=True).step()
    assert relative_errors(int8_linear(x, layer.weight.requires_grad_(False)), layer(x)).max() < 0.03
    assert torch.equal(copy.deepcopy(layer).weight, layer.weight)


@pytest.mark.slow
def test_the_built_in_model_finds_the_same_but_not_to_the_bit(capsys):
    exact, quick = (frcnn.load(size=224, precision=name).detect(SAMPLE_PHOTO) for name in ("float32", "int8"))
    assert quick.names == exact.names == ["person"]
    assert iou(quick.boxes, exact.boxes) > 0.97
    assert 0 < abs(quick.scores - exact.scores) < 0.03
    assert "Running on cpu in int8" in capsys.readouterr().err
    frcnn.load("builtin-fast", precision="int8")
    assert "Running on cpu in float32" in capsys.readouterr().err
