import dataclasses
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torchvision.models.detection._utils import Matcher
from torchvision.ops import box_iou

import frcnn
from frcnn.config.anchors import anchor_shapes, fit_anchors
from frcnn.config.changes import with_changes
from frcnn.config.presets import PRESETS, preset_named
from frcnn.config.recipe import Augmentation
from frcnn.config.two_stage_spec import AnchorSpec, MatcherSpec, RpnSpec, SamplerSpec
from frcnn.data.cleaning import clean
from frcnn.inference.backend import Selection
from frcnn.model import matcher, runtime
from frcnn.model.anchors import anchor_grid
from frcnn.model.batch import Batch
from frcnn.model.matcher import BACKGROUND, IGNORED, match, sample
from frcnn.model.network import Network
from frcnn.model.runtime import Runtime
from frcnn.model.two_stage.rpn_losses import RpnOutputs, rpn_losses
from frcnn.paper.presets import PAPER_PRESETS
from frcnn.structures.boxes import Size
from frcnn.training.data.collation import collate
from frcnn.training.data.views import ViewKey, Views
from layouts import write_image
from networks import noise, target

VARIANTS = {
    **{name: preset_named(name) for name in ("dinov2-small", "resnet18-fpn", "resnet50-fpn", "resnet18")},
    "the built-in design": with_changes(PRESETS["dinov2-multiscale"], {"backbone.layers": [1, 2]}),
    "the dense head": PRESETS["fast"],
    "masks": with_changes(PRESETS["resnet18-fpn"], {"head.mask_head.enabled": True}),
    "an edge head on an FPN": with_changes(PRESETS["resnet18-fpn"], {"head.edge_head.enabled": True}),
    "the last stage as the head": with_changes(
        PAPER_PRESETS["resnet101"],
        {
            "backbone.architecture": "test_resnet",
            "head.roi_sampler.sampler.count": 8,
            "head.rpn.post_nms_top_k": 8,
        },
    ),
    "one level, sampled anchors": with_changes(
        PRESETS["resnet18-fpn"],
        {
            "neck.kind": "none",
            "head.anchors.sizes": [[64]],
            "head.rpn.objectness_loss": "sampled_cross_entropy",
        },
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_learns_and_detects_with_and_without_objects(variant, precision):
    torch.manual_seed(0)
    spec = VARIANTS[variant].model
    network, side = Network(spec, ["a", "b"]), 3 * max(spec.input.size_divisor, 14)
    network.set_trainable_stages(trained_stages=1)
    for truth in ([target(), target()], [target(), target([[5, 5, 30, 40]])]):
        batch = noise(side, side, *truth)
        with Runtime.choose("cpu", precision).autocast():
            losses = network.losses(batch, torch.Generator())
            found = network.predict(batch, Selection(0, max_detections=2))
        sum(losses.values()).backward()
        assert all(loss.isfinite() for loss in losses.values())
        assert all(p.grad.isfinite().all() for p in network.parameters() if p.requires_grad)
        assert [image.boxes.shape for image in found] == [(2, 4)] * 2
        assert all(image.boxes.min() >= 0 and image.boxes.max() <= side for image in found)


def test_anchors_keep_their_area_at_every_ratio():
    assert anchor_shapes([8], [0.25, 4]).tolist() == [[-8, -2, 8, 2], [-2, -8, 2, 8]]


def test_anchors_lie_at_cell_centres_row_by_row():
    grid = anchor_grid(torch.tensor([[-1.0, -2, 1, 2]]), height=2, width=2, steps=Size(10, 10))
    assert grid.tolist() == [[4, 3, 6, 7], [14, 3, 16, 7], [4, 13, 6, 17], [14, 13, 16, 17]]


def test_fitted_anchors_cover_small_tall_objects():
    widths = np.random.default_rng(0).uniform(4, 12, 200)
    sides = np.stack([widths, 4 * widths], axis=1)
    fitted = fit_anchors(AnchorSpec(((32, 64), (128, 256))), sides)
    anchors = torch.from_numpy(anchor_shapes(np.ravel(fitted.sizes), fitted.ratios))
    objects = torch.from_numpy(np.concatenate([-sides / 2, sides / 2], axis=1))
    assert box_iou(objects, anchors).amax(dim=1).min() > 0.7


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("pairs_at_once", [1, 10**6])
def test_the_matcher_agrees_with_torchvision(seed, pairs_at_once, monkeypatch):
    monkeypatch.setattr(matcher, "pairs_at_once", lambda _: pairs_at_once)
    torch.manual_seed(seed)
    boxes = (100 * torch.rand(506, 2, 2)).sort(dim=1).values.view(-1, 4)
    objects, anchors = boxes[:6], boxes[6:]
    expected = Matcher(0.7, 0.3, allow_low_quality_matches=True)(box_iou(objects, anchors))
    assert match(anchors, target(objects.tolist()), MatcherSpec(0.7, 0.3, 1)).tolist() == expected.tolist()


def test_boxes_inside_an_ignored_region_are_not_background():
    boxes = torch.tensor([[0.0, 0, 10, 10], [20, 20, 30, 30], [200, 200, 210, 210]])
    truth = target([[0, 0, 10, 10]], ignored=[[0, 0, 100, 100]])
    assert match(boxes, truth, MatcherSpec(0.5, 0.5)).tolist() == [0, IGNORED, BACKGROUND]


@pytest.mark.parametrize(("positives", "drawn"), [(0, 0), (3, 3), (50, 8)])
def test_a_sample_caps_its_positives_and_fills_up_with_background(positives, drawn):
    matches = torch.tensor([0] * positives + [IGNORED] * 40 + [BACKGROUND] * 40)
    chosen = matches[sample(matches, SamplerSpec(32, 0.25), torch.rand(len(matches)))]
    assert chosen.tolist() == [0] * drawn + [BACKGROUND] * (32 - drawn)


def test_a_class_that_was_not_verified_is_not_punished_in_the_background(tmp_path):
    write_image(tmp_path / "i.jpg")
    (tmp_path / "boxes.csv").write_text(
        "ImageID,LabelName,XMin,XMax,YMin,YMax,IsGroupOf\ni,a,.1,.5,.1,.5,0\nj,c,0,1,0,1,0\nj,b,0,1,0,1,0"
    )
    (tmp_path / "labels.csv").write_text("ImageID,LabelName,Confidence\ni,b,0")
    dataset = frcnn.read_dataset(tmp_path)
    network = Network(with_changes(PRESETS["resnet18-fpn"], {"input.long_side": 96}).model, dataset.classes)
    views = Views(clean(dataset)[0].samples, dataset.classes, network.spec.input, Augmentation())
    batch = collate([views[ViewKey(0)]], torch.device("cpu"))
    background = [dataclasses.replace(one, objects=one.objects[:0]) for one in batch.targets]
    network.losses(dataclasses.replace(batch, targets=background), torch.Generator())["head_class"].backward()
    present, absent, unknown = network.head.box_head.classifier.bias.grad[-3:]
    assert present != 0
    assert absent > 0
    assert unknown == 0


def test_a_head_that_knows_nothing_has_the_loss_of_a_uniform_guess():
    network = Network(PRESETS["resnet18-fpn"].model, ["a", "b", "c"])
    torch.nn.init.zeros_(network.head.box_head.classifier.weight)
    losses = network.losses(noise(64, 64, target([[5, 5, 30, 40]])), torch.Generator())
    assert losses["head_class"].item() == pytest.approx(math.log(4))


def test_the_default_rpn_loss_by_hand():
    first, second = [0, 0, 10, 10], [100, 0, 110, 10]
    # Two anchors for the first object, one for the second, one for nothing, and one in an ignored region.
    anchors = torch.tensor([first, [0, 0, 10, 8], [100, 0, 110, 5], [50, 50, 60, 60], [200, 0, 210, 10.0]])
    probabilities = torch.tensor([[0.5, 0.5, 0.25, 0.25, 0.9]])
    outputs = RpnOutputs(anchors, probabilities.logit(), torch.zeros(1, 5, 4), [5], 1)
    batch = Batch([Size(300, 100)], targets=[target([first, second], ignored=[[190, 0, 220, 20]])])
    losses = rpn_losses(outputs, batch, RpnSpec(), torch.Generator())
    # The IoUs are 1, 0.8, 0.5 and 0. Each cross-entropy is weighted by the squared gap to its IoU.
    terms = [
        0.5**2 * math.log(2),
        0.3**2 * math.log(2),
        0.25**2 * -(0.5 * math.log(0.25) + 0.5 * math.log(0.75)),
        0.25**2 * -math.log(0.75),
    ]
    assert losses["rpn_score"].item() == pytest.approx(sum(terms) / (1 + 0.8 + 0.5))
    # An anchor inside its object has a GIoU that equals its IoU. Each object's anchors are averaged first.
    assert losses["rpn_box"].item() == pytest.approx(((0 + 0.2) / 2 + 0.5) / 2)


def test_the_parts_declare_which_optimiser_each_weight_gets():
    network = Network(PRESETS["resnet18-fpn"].model, ["a"])
    network.set_trainable_stages(trained_stages=1)
    groups = {name: set(group) for name, group in network.parameter_groups()._asdict().items()}
    rpn, box_head = network.head.proposal_source, network.head.box_head
    assert groups["backbone"] == {
        weight for weight in network.backbone.body.layer4.parameters() if weight.ndim > 1
    }
    assert {rpn.convolutions[0].weight, box_head.grid.weight, network.neck.outputs[0].weight} <= groups[
        "hidden"
    ]
    assert {rpn.objectness.weight, box_head.regressor.weight, box_head.grid.bias} <= groups["other"]
    assert sum(map(len, groups.values())) == sum(weight.requires_grad for weight in network.parameters())


def test_a_device_whose_roi_gradients_are_wrong_fails_its_trial(monkeypatch):
    assert runtime.agrees_with_cpu(torch.device("cpu"))
    pool, factors = runtime.roi_align, iter([2, 1])

    def faulty_at_first(features, *given):
        factor = next(factors)
        features.register_hook(lambda gradient: factor * gradient)
        return pool(features, *given)

    monkeypatch.setattr(runtime, "roi_align", faulty_at_first)
    assert not runtime.agrees_with_cpu(torch.device("cpu"))


def test_torchrun_stays_off_mps(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(runtime, "agrees_with_cpu", lambda _: True)
    pair = SimpleNamespace(size=2)
    assert (Runtime.choose().device.type, Runtime.choose(group=pair).device.type) == ("mps", "cpu")
    with pytest.raises(frcnn.FrcnnError, match="MPS under torchrun"):
        Runtime.choose("mps", group=pair)


@pytest.mark.parametrize(("supported", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_auto_precision_asks_the_processor(supported, dtype, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: supported)
    assert Runtime.choose("cpu").dtype == dtype
