import math

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from torchvision.models.detection._utils import Matcher
from torchvision.ops import box_iou

import frcnn
from frcnn.core.anchors import anchor_shapes, fit_anchors
from frcnn.core.boxes import Size
from frcnn.core.errors import ModelError, SettingError
from frcnn.core.presets import PRESETS, with_changes
from frcnn.core.recipe import Augmentation
from frcnn.core.schemes import JOINT
from frcnn.core.spec import AnchorSpec, BackboneSpec, Labelling, Sampling
from frcnn.inference.backend import Selection
from frcnn.model import targets
from frcnn.model.backbone import build_backbone
from frcnn.model.network import FasterRcnn
from frcnn.model.rpn import anchor_grid
from frcnn.model.runtime import Runtime
from frcnn.model.targets import BACKGROUND, IGNORED, Target, assign, sample
from frcnn.training.batches import Batches, ViewKey
from frcnn.weights.pretrained import load_pretrained
from layouts import write_image

VARIANTS = {
    **{name: PRESETS[name] for name in ("dinov2-small", "resnet18-fpn", "resnet50-fpn", "resnet18")},
    "the built-in design": with_changes(PRESETS["dinov2-voc"], {"backbone.layers": [1, 2]}),
    "the last stage as the head": with_changes(
        PRESETS["resnet101"],
        {"backbone.architecture": "test_resnet", "head.sampling.count": 8, "rpn.proposals": 8},
    ),
    "one level, sampled anchors": with_changes(
        PRESETS["resnet18-fpn"],
        {"neck.kind": "none", "anchors.sizes": [[64]], "rpn.sampling": {"count": 256}},
    ),
}


def target(boxes=(), ignored=()):
    boxes, ignored = (torch.tensor(rows, dtype=torch.float32).view(-1, 4) for rows in (boxes, ignored))
    return Target(boxes, torch.zeros(len(boxes), dtype=torch.long), ignored)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_learns_and_detects_with_and_without_objects(variant, precision):
    torch.manual_seed(0)
    spec = VARIANTS[variant].model
    network, side = FasterRcnn(spec, ["a", "b"]), 3 * max(spec.input.step, 14)
    network.let_learn(JOINT, trained_stages=1)
    pixels, sizes = torch.randint(256, (2, side, side, 3), dtype=torch.uint8), [Size(side, side)] * 2
    for truth in ([target(), target()], [target(), target([[5, 5, 30, 40]])]):
        with Runtime.choose("cpu", precision).autocast():
            maps = network.maps(network.features(pixels))
            losses = network.losses(maps, sizes, truth, torch.Generator())
            found = network.detect(maps, sizes, Selection(0, limit=2))
        sum(losses.values()).backward()
        assert all(loss.isfinite() for loss in losses.values())
        assert all(p.grad.isfinite().all() for p in network.parameters() if p.requires_grad)
        assert [own.boxes.shape for own in found] == [(2, 4)] * 2
        assert all(own.boxes.min() >= 0 and own.boxes.max() <= side for own in found)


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
def test_labelling_agrees_with_torchvision(seed, pairs_at_once, monkeypatch):
    monkeypatch.setattr(targets, "_PAIRS_AT_ONCE", pairs_at_once)
    torch.manual_seed(seed)
    boxes = (100 * torch.rand(506, 2, 2)).sort(dim=1).values.view(-1, 4)
    objects, anchors = boxes[:6], boxes[6:]
    expected = Matcher(0.7, 0.3, allow_low_quality_matches=True)(box_iou(objects, anchors))
    assert assign(anchors, target(objects.tolist()), Labelling(0.7, 0.3, 1)).tolist() == expected.tolist()


def test_boxes_inside_an_ignored_region_are_not_background():
    boxes = torch.tensor([[0.0, 0, 10, 10], [20, 20, 30, 30], [200, 200, 210, 210]])
    truth = target([[0, 0, 10, 10]], ignored=[[0, 0, 100, 100]])
    assert assign(boxes, truth, Labelling(0.5, 0.5)).tolist() == [0, IGNORED, BACKGROUND]


@pytest.mark.parametrize(("positives", "drawn"), [(0, 0), (3, 3), (50, 8)])
def test_a_sample_caps_its_positives_and_fills_up_with_background(positives, drawn):
    assigned = torch.tensor([0] * positives + [IGNORED] * 40 + [BACKGROUND] * 40)
    chosen = assigned[sample(assigned, Sampling(32, 0.25), torch.Generator())]
    assert chosen.tolist() == [0] * drawn + [BACKGROUND] * (32 - drawn)


def test_a_class_that_was_not_verified_is_not_punished(tmp_path):
    write_image(tmp_path / "i.jpg")
    (tmp_path / "boxes.csv").write_text(
        "ImageID,LabelName,XMin,XMax,YMin,YMax,IsGroupOf\ni,a,.1,.5,.1,.5,0\nj,c,0,1,0,1,0\nj,b,0,1,0,1,0"
    )
    (tmp_path / "labels.csv").write_text("ImageID,LabelName,Confidence\ni,b,0")
    dataset = frcnn.read_dataset(tmp_path)
    network = FasterRcnn(
        with_changes(PRESETS["resnet18-fpn"], {"input.long_side": 96}).model, dataset.classes
    )
    batches = Batches(network, Runtime.choose("cpu", "float32"), dataset.samples, Augmentation(), seed=0)
    batch = batches.make([ViewKey(dataset.samples[0])])
    network.losses(network.maps(batch.features), batch.sizes, batch.targets, torch.Generator())[
        "head_class"
    ].backward()
    present, absent, unknown = network.head.output.bias.grad[-3:]
    assert present != 0
    assert absent > 0
    assert unknown == 0


def test_a_head_that_knows_nothing_has_the_loss_of_a_uniform_guess():
    network = FasterRcnn(PRESETS["resnet18-fpn"].model, ["a", "b", "c"])
    torch.nn.init.zeros_(network.head.output.weight)
    maps = network.maps(network.features(torch.zeros(1, 64, 64, 3)))
    losses = network.losses(maps, [Size(64, 64)], [target([[5, 5, 30, 40]])], torch.Generator())
    assert losses["head_class"].item() == pytest.approx(math.log(4))


@pytest.mark.parametrize("architecture", ["resnet18", "resnet50"])
def test_folded_norms_give_the_maps_of_timm(architecture, tmp_path):
    torch.manual_seed(0)
    original = timm.create_model(architecture, zero_init_last=False)
    original(torch.randn(4, 3, 64, 64))  # moves the norms' statistics away from their start
    original.eval()
    save_file(original.state_dict(), tmp_path / "weights.safetensors")
    changes = {"backbone": BackboneSpec(architecture, "", (2, 3)), "anchors.sizes": [[8], [16]]}
    network = FasterRcnn(with_changes(PRESETS["resnet18-fpn"], changes).model, ["a"])
    load_pretrained(network, tmp_path / "weights.safetensors")
    backbone = network.backbone
    pixels = torch.randn(1, 3, 64, 96)
    expected = original.forward_intermediates(pixels, [2, 3], intermediates_only=True)
    torch.testing.assert_close(backbone(pixels), expected, atol=1e-3, rtol=1e-3)
    assert backbone.strides == [8, 16]


def test_weights_of_another_network_are_refused_by_name(tmp_path):
    save_file({"other": torch.zeros(1)}, tmp_path / "wrong.safetensors")
    with pytest.raises(ModelError, match=r"wrong\.safetensors does not fit.*conv1\.weight"):
        load_pretrained(FasterRcnn(PRESETS["resnet18-fpn"].model, ["a"]), tmp_path / "wrong.safetensors")


@pytest.mark.parametrize(
    ("architecture", "layer", "message"),
    [
        ("vgg11", 1, "no ResNet"),
        ("nothing", 1, "no ResNet"),
        ("test_vit", 99, "no layer 99"),
        ("resnet18", 9, "no layer 9"),
    ],
)
def test_a_backbone_that_cannot_be_built_says_why(architecture, layer, message):
    with pytest.raises(SettingError, match=message):
        build_backbone(BackboneSpec(architecture, "", (layer,)))


@pytest.mark.parametrize(("supported", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_auto_precision_asks_the_processor(supported, dtype, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: supported)
    assert Runtime.choose("cpu").dtype == dtype
