"""The paper's networks and schemes. Expected numbers are those worked out for a 600 by 1000 input."""

import json
import signal
import time
from itertools import count

import pytest
import timm
import torch
import torch.nn.functional as F
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

import frcnn
from frcnn.config.anchors import anchor_shapes
from frcnn.config.changes import with_changes
from frcnn.config.presets import preset_named
from frcnn.config.two_stage_spec import BoxLossSpec, MatcherSpec, PoolerSpec
from frcnn.inference.backend import Selection
from frcnn.model.anchors import AnchorGenerator
from frcnn.model.backbones.base import Backbone
from frcnn.model.backbones.chain import WithinChannelNorm
from frcnn.model.batch import Batch
from frcnn.model.boxes import clip, encode, iou
from frcnn.model.losses import box_regression_losses
from frcnn.model.matcher import BACKGROUND, IGNORED, match
from frcnn.model.neck import Neck
from frcnn.model.network import Network
from frcnn.model.ops.roi_align import roi_align
from frcnn.model.pooler import Pooler, Rois
from frcnn.model.runtime import Runtime
from frcnn.model.two_stage.box_head import BoxHead
from frcnn.model.two_stage.rpn import Rpn
from frcnn.model.two_stage.rpn_losses import RpnOutputs, match_anchors, rpn_losses
from frcnn.paper.presets import PAPER_PRESETS
from frcnn.paper.training.schemes import FullJoint, Phase, SchemeTrainer
from frcnn.structures.boxes import Size
from frcnn.training.optimiser import OptimizerStep, rate_at
from frcnn.weights.pretrained import load_pretrained, suited_to_file
from networks import noise, target
from shapes import NARROW

VGG16 = PAPER_PRESETS["vgg16"].model.head
INPUT = Size(1000, 600)
# 300 by 200 about the pixel (430, 280), whose centre is half a pixel further in our coordinates.
DOG = torch.tensor([[280.5, 180.5, 580.5, 380.5]])


def narrow(preset="zf", **changes):
    torch.manual_seed(0)
    return Network(with_changes(preset_named(preset), NARROW | changes).model, ["a", "b"])


def anchors_of_vgg16(columns):
    return AnchorGenerator(VGG16.anchors, [16])([torch.zeros(1, 1, 38, columns)])[0]


@pytest.fixture(scope="module")
def anchors():
    return anchors_of_vgg16(63)


@pytest.mark.parametrize(
    ("preset", "cells", "anchors", "field"),
    [
        ("vgg16", [38, 63], 21_546, 228),
        ("zf", [39, 64], 39 * 64 * 9, 171),
        ("vgg16-coco", [38, 63], 38 * 63 * 12, 228),
    ],
)
def test_info_gives_the_maps_the_anchors_and_the_receptive_field(preset, cells, anchors, field, cli):
    facts = json.loads(cli("info", "--preset", preset, "--size", "600x1000", "--json").out)
    assert (facts["feature_maps"], facts["anchors"], facts["receptive_field"]) == ([cells], anchors, field)


def test_the_parameters_of_vgg16(cli):
    rpn = Rpn(VGG16.rpn, AnchorGenerator(VGG16.anchors, [16]), 512)
    assert sum(layer.weight.numel() for layer in rpn.output_layers()) == 27_648
    assert json.loads(cli("info", "--preset", "vgg16", "--json").out)["parameters"] == {
        "backbone": 14_714_688,
        "neck": 0,
        "rpn": (9 * 512 + 1) * 512 + 513 * 54,
        "head": 25_089 * 4096 + 4097 * 4096 + 4097 * (21 + 84),
    }


def test_the_nine_anchors_have_rounded_sides():
    shapes = anchor_shapes(VGG16.anchors.sizes[0], VGG16.anchors.ratios, VGG16.anchors.rounding)
    assert (2 * shapes[:, 2:]).tolist() == [
        [scale * width, scale * height]
        for width, height in ((23, 12), (16, 16), (11, 22))
        for scale in (8, 16, 32)
    ]


def test_the_first_anchor_is_that_of_the_released_code(anchors):
    assert anchors[0].tolist() == [-84, -40, 99 + 1, 55 + 1]


def test_the_worked_example_of_the_dog(anchors):
    cell_anchors = anchors.view(38, 63, 9, 4)[18, 25]
    overlaps = iou(cell_anchors, DOG)
    assert overlaps[[1, 4]].tolist() == pytest.approx([0.708, 0.687], abs=1e-3)
    assert (overlaps > 0.41).sum() == 2
    assert encode(DOG[0], cell_anchors[1]).tolist() == pytest.approx([0.061, -0.081, -0.204, 0.041], abs=5e-4)
    assert box_regression_losses(
        torch.zeros(1, 4), cell_anchors[1:2], DOG, BoxLossSpec("smooth_l1")
    ).item() == pytest.approx(0.027, abs=5e-4)


@pytest.mark.parametrize(("width", "columns", "inside"), [(1000, 63, 8151), (800, 50, 5944)])
def test_border_anchors_are_left_out_as_in_the_released_code(width, columns, inside):
    assert (
        match_anchors(anchors_of_vgg16(columns), Batch([Size(width, 600)], targets=[target()]), VGG16.rpn)[0]
        == BACKGROUND
    ).sum() == inside


def test_the_dog_has_fourteen_positives_and_a_tall_shape_has_its_ties(anchors):
    assert (match_anchors(anchors, Batch([INPUT], targets=[target(DOG)]), VGG16.rpn)[0] >= 0).sum() == 14
    tall = torch.tensor([[360.0, 68, 501, 492]])
    overlaps = iou(
        anchors[match_anchors(anchors, Batch([INPUT], targets=[target(tall)]), VGG16.rpn)[0] >= 0], tall
    )
    assert len(overlaps) > 1
    assert overlaps.min() == overlaps.max() < 0.7


@pytest.mark.parametrize(
    ("loss", "weight"),
    [(VGG16.rpn.box_loss, 10 / (38 * 63)), (BoxLossSpec("smooth_l1", 1, 1 / 9, "sample"), 1 / 256)],
)
def test_both_forms_of_the_rpn_loss(loss, weight, anchors):
    count = len(anchors)
    untrained = RpnOutputs(anchors, torch.zeros(1, count), torch.zeros(1, count, 4), [count], 9)
    batch = Batch([INPUT], targets=[target(DOG)])
    losses = rpn_losses(untrained, batch, replace(VGG16.rpn, box_loss=loss), torch.Generator())
    errors = encode(DOG, anchors[iou(anchors, DOG) >= 0.7]).abs()
    smooth = torch.where(errors < loss.beta, errors**2 / 2 / loss.beta, errors - loss.beta / 2)
    assert losses["rpn_box"].item() == pytest.approx(weight * smooth.sum().item())
    assert losses["rpn_score"].item() == pytest.approx(0.693, abs=1e-3)


def test_background_on_voc_must_touch_an_object():
    boxes = torch.tensor([[0.0, 0, 10, 6], [0, 0, 10, 2], [0, 0, 10, 0.5]])
    labels = match(boxes, target([[0, 0, 10, 10]]), MatcherSpec(0.5, 0.5, min_negative_iou=0.1))
    assert labels.tolist() == [0, BACKGROUND, IGNORED]


def test_max_pooling_takes_whole_cells():
    cells = torch.arange(36.0).view(1, 1, 6, 6)
    box = torch.tensor([[16.0, 16, 4 * 16 + 1, 4 * 16 + 1]])  # cells 1 to 4
    pooled = Pooler(PoolerSpec(2, context=1, kind="max"), [16])([cells], Rois.of([box]))
    assert pooled.flatten().tolist() == [14, 16, 26, 28]


def test_the_norm_of_zf_stays_within_a_channel():
    x = torch.stack([torch.full((3, 3), 300.0), torch.ones(3, 3)])[None]
    y = WithinChannelNorm()(x)
    assert [y[0, 0, 1, 1], y[0, 0, 0, 0], y[0, 1, 1, 1]] == pytest.approx(
        [300 / 5.5**0.75, 300 / 3**0.75, 1], rel=1e-4
    )


def test_the_schedule_drops_to_a_tenth_and_biases_learn_twice_as_fast():
    assert [
        rate_at(done / 80, 0, PAPER_PRESETS["vgg16"].recipe.step_decay_at) for done in (0, 59, 60, 80)
    ] == [
        1,
        1,
        0.1,
        0.1,
    ]
    network = narrow("vgg16")
    network.set_trainable_stages(PAPER_PRESETS["vgg16"].recipe.trained_stages)
    frozen = {name.split(".")[3] for name, weight in network.named_parameters() if not weight.requires_grad}
    assert frozen == {"conv1_1", "conv1_2", "conv2_1", "conv2_2"}
    weight, bias = network.head.box_head.classifier.parameters()
    expected = weight.detach() - 1e-3 * (1 + 5e-4 * weight.detach())
    OptimizerStep(network, PAPER_PRESETS["vgg16"].recipe, Runtime.choose("cpu", "float32")).step(
        {"sum": weight.sum() + bias.sum()}, 0
    )
    torch.testing.assert_close((weight.detach(), bias.detach()), (expected, torch.full_like(bias, -2e-3)))


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["vgg16", "zf"])
def test_the_whole_network_takes_a_step_and_detects(preset):
    torch.manual_seed(0)
    fewer = {"head.roi_sampler.sampler.count": 8, "head.rpn.post_nms_top_k": 8}  # which changes no layer
    network = Network(with_changes(preset_named(preset), fewer).model, "ab")
    network.set_trainable_stages(preset_named(preset).recipe.trained_stages)
    before, batch = network.backbone.body[-1][-2].weight.clone(), noise(192, 144, target(DOG / 4))
    assert len(network.predict(batch, Selection(0))[0])
    updater = OptimizerStep(network, preset_named(preset).recipe, Runtime.choose("cpu", "float32"))
    assert updater.step(network.losses(batch, torch.Generator()), 0)
    assert not torch.equal(before, network.backbone.body[-1][-2].weight)


@pytest.mark.parametrize("phase", [Phase(), FullJoint()])
def test_the_box_heads_loss_reaches_the_rpn_only_in_full_joint_training(phase):
    network = narrow(**{"head.pooler.kind": "align"})
    losses = phase.losses(network, network.feature_maps(noise(128, 96, target(DOG / 6))), torch.Generator())
    rpn = network.head.proposal_source
    weights = rpn.objectness.weight, rpn.regressor.weight
    gradients = torch.autograd.grad(
        losses["head_class"] + losses["head_box"], weights, materialize_grads=True
    )
    assert [bool(gradient.any()) for gradient in gradients] == [False, isinstance(phase, FullJoint)]


@pytest.mark.parametrize("samples", [0, 2])
def test_the_poolers_gradient_for_the_box(samples):
    torch.manual_seed(0)
    features = torch.randn(2, 2, 6, 7, dtype=torch.float64, requires_grad=True)
    boxes = torch.tensor(
        [[0.73, 1.21, 5.37, 4.93], [-0.31, 2.17, 3.29, 5.71]], dtype=torch.float64, requires_grad=True
    )
    assert torch.autograd.gradcheck(
        lambda *given: roi_align(*given, torch.arange(2), 3, samples), (features, boxes)
    )


def test_the_ablations_of_the_rpn():
    def proposals(use_scores=True, use_deltas=True, **of_rpn):
        ablation = {"head.ablation": {"use_scores": use_scores, "use_deltas": use_deltas}}
        network = narrow(**ablation, **{f"head.rpn.{key}": value for key, value in of_rpn.items()})
        rpn = network.head.proposal_source
        torch.nn.init.normal_(rpn.regressor.weight, std=0.1)
        with torch.no_grad():
            maps = network.feature_maps(noise(128, 96))
            return rpn(maps)[0], clip(rpn.anchors(maps.levels)[0], maps.batch.limits)

    def most_overlap(boxes):
        return iou(boxes[:, None], boxes).triu(1).max()

    usual, anchors = proposals()
    assert most_overlap(usual.boxes) <= 0.7 < most_overlap(proposals(nms_iou=1, post_nms_top_k=200)[0].boxes)
    assert torch.equal(proposals(post_nms_top_k=5)[0].boxes, usual.boxes[:5])
    assert iou(usual.boxes[:, None], anchors).amax(dim=1).min() < 0.99
    assert iou(proposals(use_deltas=False)[0].boxes[:, None], anchors).amax(dim=1).min() > 0.999
    assert proposals(use_scores=False)[0].scores.tolist() == [1] * len(usual.scores)
    assert not torch.equal(proposals(use_scores=False)[0].boxes, proposals(nms_iou=1)[0].boxes)


def test_one_stage_takes_every_anchor_and_trains_no_rpn():
    network = narrow(**{"head.proposals.method": "windows"})
    batch, windows = noise(128, 96, target(DOG / 6)), network.head.proposal_source
    maps = network.feature_maps(batch)
    assert len(windows(maps)[0]) > 0.9 * len(windows.anchors(maps.levels)[0])
    assert set(network.losses(batch, torch.Generator())) == {"head_class", "head_box"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "scheme"), [("zf", "alternating"), ("vgg16", "joint"), ("zf", "full-joint")]
)
def test_a_narrow_network_learns_the_shapes(preset, scheme, shapes, tmp_path):
    settings, epochs = NARROW | {"scheme": scheme, "trained_stages": 5}, 16 if scheme == "alternating" else 8
    detector = frcnn.train(
        shapes,
        tmp_path,
        preset=preset,
        settings=settings,
        epochs=epochs,
        val_split="none",
        precision="float32",
    )
    assert frcnn.evaluate(shapes, detector).summary["AP50"] > 0.6


@pytest.mark.slow
def test_each_of_the_four_steps_changes_only_its_own_layers(few_shapes, tmp_path, monkeypatch):
    starts, ends, begin = [], [], SchemeTrainer.choose_weights

    def watched(trainer):
        ends.append({name: tensor.clone() for name, tensor in trainer.network.state_dict().items()})
        begin(trainer)
        starts.append({name: tensor.clone() for name, tensor in trainer.network.state_dict().items()})

    def changed(before, after):
        return {
            name.removeprefix("head.").split(".")[0]
            for name in before
            if name in after and not torch.equal(before[name].cpu(), after[name].cpu())
        }

    monkeypatch.setattr(SchemeTrainer, "choose_weights", watched)
    frcnn.train(few_shapes, tmp_path, preset="zf", settings=NARROW, epochs=4)
    ends = [*ends[1:], load_file(tmp_path / "model.safetensors")]
    rpn = "proposal_source"
    assert list(map(changed, starts, ends)) == [
        {"backbone", rpn},
        {"backbone", "box_head"},
        {rpn},
        {"box_head"},
    ]
    assert changed(starts[0], starts[1]) == {rpn}  # the head's backbone starts over
    assert changed(ends[1], ends[3]) == {rpn, "box_head"}
    first = "backbone.body.0.conv1.weight"
    assert torch.equal(ends[0][first], ends[1][f"head.{rpn}.{first}"])
    assert f"head.{rpn}.{first}" not in ends[3]


def test_stopping_after_step_two_keeps_two_backbones(few_shapes, tmp_path, cli):
    frcnn.train(few_shapes, tmp_path, preset="zf", settings=NARROW | {"scheme": "unshared"}, epochs=2)
    facts = json.loads(cli("info", "--model", tmp_path, "--json").out)
    assert facts["parameters"]["backbone"] == 2 * sum(
        weight.numel() for weight in narrow().backbone.parameters()
    )
    assert len(frcnn.load(tmp_path).detect(few_shapes / "test/test0.png", 0))


@pytest.mark.slow
def test_a_run_that_is_stopped_in_each_step_ends_with_the_same_weights(few_shapes, tmp_path, monkeypatch):
    def train(out):
        settings = NARROW | {"head.box_head.dropout": 0.5}
        frcnn.train(
            few_shapes, tmp_path / out, preset="zf", settings=settings, epochs=4, resume=True, device="cpu"
        )
        return load_file(tmp_path / out / "model.safetensors")

    whole, steps, step = train("whole"), count(), OptimizerStep.step

    def interrupted(*given):
        if next(steps) in (7, 9, 13, 21):
            signal.raise_signal(signal.SIGINT)
        return step(*given)

    monkeypatch.setattr(OptimizerStep, "step", interrupted)
    for _ in range(4):
        with pytest.raises(KeyboardInterrupt):
            train("cut")
    torch.testing.assert_close(train("cut"), whole, atol=0, rtol=0)


def test_the_top_of_a_resnet_becomes_the_head(tmp_path):
    original = timm.create_model("resnet18", zero_init_last=False).eval()
    save_file(original.state_dict(), tmp_path / "w.safetensors")
    network = Network(
        with_changes(PAPER_PRESETS["resnet101"], {"backbone.architecture": "resnet18"}).model, "a"
    )
    load_pretrained(network, tmp_path / "w.safetensors")
    x = torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(
        network.head.box_head.convolutions(network.backbone.feature_maps(x)[0]),
        original.forward_features(x),
        atol=1e-3,
        rtol=1e-3,
    )


def test_vgg16_takes_the_convolutions_and_the_top_of_timms_classifier(tmp_path):
    from timm.models.vgg import VGG, cfgs

    original = VGG(
        [layer if layer == "M" else layer // 8 for layer in cfgs["vgg16"]], mlp_ratio=1 / 64
    ).eval()
    original.pre_logits.fc2 = torch.nn.Conv2d(64, 64, 1)
    save_file(original.state_dict(), tmp_path / "w.safetensors")
    network = narrow(
        "vgg16", **{"backbone.width": 1 / 8, "head.box_head.width": 64, "head.pooler.output_size": 7}
    )
    load_pretrained(network, tmp_path / "w.safetensors")
    x = torch.randn(1, 3, 224, 224)
    grid = F.max_pool2d(network.backbone.feature_maps(x)[0], 2).permute(0, 2, 3, 1).flatten(1)
    expected = original.pre_logits(original.features(x)).flatten(1)
    torch.testing.assert_close(
        network.head.box_head.hidden(network.head.box_head.grid(grid)), expected, atol=1e-4, rtol=1e-3
    )


def test_caffes_zf_keeps_its_pixels_and_its_halved_outputs(tmp_path):
    network = narrow()
    convolutions = {
        name.split(".", 1)[1]: tensor.contiguous()
        for name, tensor in network.backbone.body.state_dict().items()
    }
    top = {"fc6.weight": torch.randn(network.head.box_head.grid.weight.shape), "fc6.bias": torch.randn(64)}
    top |= {"fc7.weight": torch.randn(64, 64), "fc7.bias": torch.randn(64)}
    save_file(convolutions | top, tmp_path / "zf.safetensors")
    pixels, grid = (
        255 * torch.rand(1, 64, 64, 3),
        torch.randn(1, network.backbone.channels[0], *[network.spec.head.pooler.output_size] * 2),
    )
    bgr = pixels.flip(3) - torch.tensor([102.9801, 115.9465, 122.7717])
    (expected,), x = network.backbone.feature_maps(bgr.permute(0, 3, 1, 2)), grid.flatten(1)
    for layer in ("fc6", "fc7"):
        x = F.linear(x, top[f"{layer}.weight"], top[f"{layer}.bias"]).relu() / 2
    network = narrow(
        backbone=suited_to_file(
            with_changes(PAPER_PRESETS["zf"], NARROW).model.backbone, tmp_path / "zf.safetensors"
        )
    )
    load_pretrained(network, tmp_path / "zf.safetensors")
    ours = (
        network.backbone(pixels)[0],
        network.head.box_head.hidden(network.head.box_head.grid(grid.permute(0, 2, 3, 1).flatten(1))),
    )
    torch.testing.assert_close(ours, (expected, x), atol=1e-2, rtol=1e-3)


def test_bench_times_the_three_steps(run, cli, monkeypatch):
    # On a made-up clock, each part takes a time of its own.
    now = [0]

    def slowed(part, seconds):
        forward = part.forward

        def slow_forward(*given):
            now[0] += seconds
            return forward(*given)

        monkeypatch.setattr(part, "forward", slow_forward)

    for part, seconds in ((Backbone, 100), (Neck, 20), (Rpn, 7), (BoxHead, 2)):
        slowed(part, seconds)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0] / 1000)
    times = json.loads(cli("bench", "--model", run, "--repeats", 1, "--json").out)["milliseconds"]
    # The box head runs twice.
    assert times == pytest.approx({"convolutions": 120, "proposals": 7, "regions": 4, "total": 131})
