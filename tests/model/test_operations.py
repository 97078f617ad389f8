"""The detector's operations against torchvision's."""

import pytest
import torch
import torchvision.ops
from hypothesis import example, given
from hypothesis import strategies as st
from torchvision.models.detection._utils import BoxCoder

from frcnn.config.two_stage_spec import PoolerSpec
from frcnn.model.boxes import decode, encode, iou
from frcnn.model.layers import Conv3x3
from frcnn.model.losses import giou_loss
from frcnn.model.ops.roi_align import roi_align
from frcnn.model.ops.winograd import FixedWinograd, Winograd
from frcnn.model.pooler import Pooler, Rois
from frcnn.model.suppression import nms, nms_in_each_image, nms_in_one_call

seeds = st.integers(0, 2**31)


def random_boxes(count, extent, *, degenerate=False):
    """Boxes that may leave the extent. If `degenerate`, some are lines, points or copies of others."""
    corners = (1.4 * torch.rand(count, 2) - 0.3) * extent
    sides = (0.02 + torch.rand(count, 2) ** 2) * extent
    if degenerate:
        sides *= torch.rand(count, 2) > 0.15
    boxes = torch.cat([corners, corners + sides], dim=1)
    return boxes[torch.randint(count, (count,))] if degenerate and count else boxes


@given(
    seeds, st.integers(0, 30), st.integers(1, 12), st.integers(1, 12), st.integers(1, 7), st.integers(0, 3)
)
@example(0, 0, 5, 5, 7, 2)
@example(0, 9, 1, 1, 7, 2)
def test_roi_align_and_its_gradient(seed, count, height, width, bins, samples):
    torch.manual_seed(seed)
    features = torch.randn(2, 3, height, width, requires_grad=True)
    boxes, images = random_boxes(count, max(height, width), degenerate=True), torch.randint(2, (count,))
    ours = roi_align(features, boxes, images, bins, samples).permute(0, 3, 1, 2)
    regions = torch.cat([images[:, None], boxes], dim=1)
    theirs = torchvision.ops.roi_align(features, regions, bins, 1, samples, aligned=True)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    upstream = torch.randn_like(theirs)
    if not ours.requires_grad:  # no box had a sample
        return
    gradients = [torch.autograd.grad(pooled, features, upstream) for pooled in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@given(seeds, st.integers(0, 3), st.integers(1, 70), st.integers(1, 70))
@example(0, 2, 13, 403)  # two bands, the second of one row of cells
@example(0, 1, 9, 810)  # a band for each row of tiles
def test_winograds_convolution_and_its_gradients_are_the_plain_ones(seed, count, height, width):
    torch.manual_seed(seed)
    conv, x = torch.nn.Conv2d(3, 5, 3, padding=1), torch.randn(count, 3, height, width)
    torch.testing.assert_close(FixedWinograd(conv)(x), conv(x), atol=1e-4, rtol=0)
    inputs = x.requires_grad_(), conv.weight, conv.bias
    ours, plain = Winograd.apply(*inputs), conv(x)
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=0)
    gradient = torch.randn_like(plain)
    for actual, wanted in zip(
        *(torch.autograd.grad(y, inputs, gradient) for y in (ours, plain)), strict=True
    ):
        torch.testing.assert_close(actual, wanted, atol=2e-3, rtol=1e-4)


def test_a_wide_layer_learns_by_winograds_method_only_in_float32():
    conv, x = Conv3x3(96, 96), torch.randn(1, 96, 30, 30)
    with torch.inference_mode():  # whose cached tables must serve training too
        conv(x)
    y = conv(x)
    assert y.grad_fn.name() == "WinogradBackward"
    y.relu_().sum().backward()
    torch.testing.assert_close(conv.bias.grad, (y > 0).sum(dim=(0, 2, 3)).float())
    with torch.autocast("cpu", torch.bfloat16):
        assert conv(x).dtype == torch.bfloat16


def test_each_box_is_pooled_from_the_level_of_its_size():
    # By the FPN paper's rule, sides of 224 and 448 begin the levels of stride 16 and 32.
    strides, sides = [8, 16, 32], torch.tensor([460.0, 10, 230, 220, 440, 900])
    maps = [torch.full((1, 1, 1024 // stride, 1024 // stride), float(stride)) for stride in strides]
    boxes = 50 + sides[:, None] * torch.tensor([0, 0, 1, 1])
    pooled = Pooler(PoolerSpec(1, 1), strides)(maps, Rois.of([boxes]))
    assert pooled.flatten().tolist() == pytest.approx([32, 8, 16, 8, 16, 32])


@given(seeds, st.integers(0, 700), st.sampled_from([0, 0.3, 0.5, 0.7]), st.integers(1, 4000), st.booleans())
@example(0, 0, 0.5, 10, False)
@example(0, 0, 0.5, 10, True)
@example(0, 700, 0.7, 800, True)
@example(0, 700, 0.3, 3000, True)
@example(0, 0, 0.3, 3000, True)
def test_nms(seed, count, threshold, limit, grouped):
    torch.manual_seed(seed)
    boxes, scores = random_boxes(count, 100, degenerate=True), torch.randperm(count).float()
    groups = torch.randint(3 if grouped else 1, (count,))
    kept = torch.zeros(count, dtype=torch.bool)
    for group in groups.unique():
        members = (groups == group).nonzero()[:, 0]
        kept[members[torchvision.ops.nms(boxes[members], scores[members], threshold)]] = True
    expected = [index for index in scores.argsort(descending=True).tolist() if kept[index]][:limit]
    assert nms(boxes, scores, threshold, limit, groups if grouped else None).tolist() == expected


@given(seeds, st.integers(1, 4), st.integers(0, 60), st.integers(1, 40), st.booleans())
def test_the_one_nms_call_of_a_gpu_keeps_what_a_call_for_each_image_does(seed, images, count, limit, grouped):
    torch.manual_seed(seed)
    boxes = torch.stack([random_boxes(count, 100) for _ in range(images)])
    groups = torch.randint(3, (count,)) if grouped else None
    given = boxes, torch.rand(images, count), torch.rand(images, count) > 0.3, groups, 0.4, limit
    assert [kept.tolist() for kept in nms_in_one_call(*given)] == [
        kept.tolist() for kept in nms_in_each_image(*given)
    ]


def test_nms_keeps_an_overlap_of_exactly_the_threshold_and_the_first_of_two_ties():
    boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 10], [0, 0, 10, 5]])
    assert nms(boxes, torch.ones(3), 0.5, 10).tolist() == [0, 2]


@given(seeds, st.integers(0, 50), st.sampled_from([(1, 1), (10, 5)]), st.booleans())
@example(0, 0, (1, 1), False)
def test_box_coding(seed, count, weights, degenerate):
    torch.manual_seed(seed)
    boxes, references = (random_boxes(count, 100, degenerate=degenerate) for _ in range(2))
    coder = BoxCoder((weights[0], weights[0], weights[1], weights[1]))
    close = {"atol": 1e-3, "rtol": 1e-4, "equal_nan": True}
    torch.testing.assert_close(
        encode(boxes, references, weights), coder.encode_single(boxes, references), **close
    )
    deltas = 2 * weights[1] * torch.randn(count, 4)  # some are large enough to be capped
    torch.testing.assert_close(
        decode(deltas, references, weights), coder.decode_single(deltas, references).view(-1, 4), **close
    )


@given(seeds, st.integers(0, 20))
def test_iou_and_the_giou_loss(seed, count):
    torch.manual_seed(seed)
    a, b = random_boxes(count, 100), random_boxes(count, 100)
    torch.testing.assert_close(iou(a[:, None], b), torchvision.ops.box_iou(a, b))
    torch.testing.assert_close(giou_loss(a, b), torchvision.ops.generalized_box_iou_loss(a, b))
