"""`--backbone`, and what timm says of its networks."""

import json

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

import frcnn
from frcnn.config.changes import with_changes
from frcnn.config.presets import PRESETS
from frcnn.config.spec import BackboneSpec
from frcnn.model.backbones import build_backbone, with_pixel_statistics
from frcnn.model.backbones.choosing import preset_around
from frcnn.model.backbones.dinov2 import WIDTHS_AND_DEPTHS
from frcnn.model.backbones.timm_models import IsotropicBackbone, timm_backbone
from frcnn.model.layers import bake_norms
from frcnn.model.network import Network
from frcnn.paper.presets import PAPER_PRESETS
from frcnn.training.plan.planner import trained_stages
from frcnn.training.procedure import Procedure
from frcnn.utils.errors import ModelError, SettingError
from frcnn.weights.model_file import load_model, read_header
from frcnn.weights.pretrained import load_pretrained, pretrained_file
from networks import plan_for
from shapes import as_options, write_shapes

# The smallest network of each family, by the module that timm keeps it in.
FAMILIES = {
    "byobnet": "test_byobnet",
    "convnext": "test_convnext",
    "efficientnet": "test_efficientnet_gn",
    "mambaout": "test_mambaout",  # whose maps are channels-last
    "nfnet": "test_nfnet",
    "resnet": "test_resnet",
    "vision_transformer": "test_vit",  # with patches of 16
    "vision_transformer_relpos": "test_vit_relpos",  # which takes only one size
}
# Most of an export's time goes to the head, which the families share.
EXPORTED_WHOLE = ("vision_transformer_relpos",)
SMALL = {
    "backbone.weights": "",
    "input.long_side": 128,
    "neck.channels": 16,
    "head.box_head.width": 16,
    "head.passes": 1,
    "head.edge_head.enabled": False,
    "trained_stages": 1,
    "batch_size": 6,
}


@pytest.fixture(scope="module")
def one_batch(tmp_path_factory):
    root = write_shapes(tmp_path_factory.mktemp("batch"), train=6)
    assert 0 < sum(not len(sample.objects) for sample in frcnn.read_dataset(root).samples) < 6
    return root


def check_export_of_backbone(network):
    """It is traced at one size and run at another."""
    bake_norms(network)
    backbone, any_size = network.backbone.eval(), dict.fromkeys((1, 2), torch.export.Dim.DYNAMIC)
    pixels = 255 * torch.rand(1, 160, 64, 3, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        example = (torch.zeros(1, 96, 128, 3),)
        exported = torch.onnx.export(backbone, example, dynamic_shapes=[any_size], opset_version=18)
        torch.testing.assert_close(list(exported(pixels)), backbone(pixels), atol=1e-3, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "name"), FAMILIES.items())
def test_each_family_trains_detects_and_exports(family, name, one_batch, tmp_path, cli):
    assert timm.models.is_model_in_modules(name, [family])
    options = ["--epochs=2", "--val-split=none", "--precision=float32", *as_options(SMALL)]
    done = cli("train", one_batch, "--backbone", name, "--out", tmp_path, *options)
    assert done.status == 0
    assert f"backbone {name}" in done.err
    first, second = (
        json.loads(line)["loss"] for line in (tmp_path / "metrics.jsonl").read_text().splitlines()
    )
    assert np.isfinite([first, second]).all()
    photo = next(one_batch.rglob("*.png"))
    wanted = frcnn.load(tmp_path, precision="float32").detect(photo, 0)
    assert len(wanted) >= 5
    if family in EXPORTED_WHOLE:
        frcnn.export_model(tmp_path, tmp_path / "model.onnx")
        found = frcnn.load(tmp_path / "model.onnx").detect(photo, 0)
        assert found.scores[:5] == pytest.approx(wanted.scores[:5], abs=0.005)
    else:
        check_export_of_backbone(load_model(tmp_path / "model.safetensors"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "indices"),
    [
        ("resnet18", [2, 3, 4]),
        ("resnet50_gn", [2, 3, 4]),
        ("test_convnext", [1, 2, 3]),
        ("test_efficientnet", [2, 3, 4]),
        ("mobilenetv3_small_050", [2, 3, 4]),
    ],
)
def test_published_weights_give_the_maps_of_timm(name, indices, tmp_path):
    torch.manual_seed(0)
    original = timm.create_model(name, **({"zero_init_last": False} if "resnet" in name else {}))
    original(torch.randn(4, 3, 64, 64))  # moves the norms' statistics away from their start
    save_file(original.eval().state_dict(), tmp_path / "weights.safetensors")
    network = Network(preset_around(name, None).model, ["a"])
    load_pretrained(network, tmp_path / "weights.safetensors")
    pixels, config = 255 * torch.rand(1, 64, 96, 3), original.pretrained_cfg
    normalised = (pixels / 255 - torch.tensor(config["mean"])) / torch.tensor(config["std"])
    expected = original.forward_intermediates(
        normalised.permute(0, 3, 1, 2), indices, intermediates_only=True
    )
    torch.testing.assert_close(network.backbone(pixels), expected, atol=1e-3, rtol=1e-3)
    assert network.backbone.strides == [8, 16, 32]


@pytest.mark.parametrize(
    ("name", "architecture", "weights", "divisor", "neck"),
    [
        ("convnext_atto", "convnext_atto.d2_in1k", "timm/convnext_atto.d2_in1k", 32, "fpn"),
        ("timm/resnet18.tv_in1k", "resnet18.tv_in1k", "timm/resnet18.tv_in1k", 32, "fpn"),
        (
            "deit_tiny_patch16_224",
            "deit_tiny_patch16_224.fb_in1k",
            "timm/deit_tiny_patch16_224.fb_in1k",
            16,
            "simple_pyramid",
        ),
        ("facebook/dinov2-base", "vit_base_patch14_dinov2", "facebook/dinov2-base", 14, "simple_pyramid"),
    ],
)
def test_a_name_brings_its_weights_its_size_divisor_and_a_neck(name, architecture, weights, divisor, neck):
    spec = preset_around(name, None).model
    assert (spec.backbone.architecture, spec.backbone.weights) == (architecture, weights)
    assert (spec.input.size_divisor, spec.input.long_side % divisor, spec.neck.kind) == (divisor, 0, neck)


def test_info_and_bench_take_a_backbone(cli):
    chosen = ("--backbone", "test_convnext", "--preset", "fast", "--size", "64x96", "--json")
    facts = json.loads(cli("info", *chosen).out)
    of_timm = timm.create_model("test_convnext", features_only=True)
    assert facts["parameters"]["backbone"] == sum(parameter.numel() for parameter in of_timm.parameters())
    assert facts["feature_maps"] == [[8, 12], [4, 6], [2, 3]]
    assert json.loads(cli("bench", *chosen, "--repeats", 1).out)["input"] == [64, 96]
    refused = cli("bench", "--backbone", "test_convnext", "--model", "builtin")
    assert "give --backbone or --model, not both" in refused.err


def test_a_named_preset_keeps_its_recipe_and_its_single_level():
    preset = preset_around("test_convnext", "vgg16")
    assert (preset.recipe, preset.model.head) == (
        PAPER_PRESETS["vgg16"].recipe,
        PAPER_PRESETS["vgg16"].model.head,
    )
    assert Network(with_changes(preset, {"head.box_head.width": 8}).model, "a").neck.strides == [16]


@pytest.mark.parametrize(
    ("weights", "red"),
    [("", 0.5), ("timm/vit_base_patch16_224.mae", 0.485), ("timm/vit_base_patch16_224.augreg_in21k", 0.5)],
)
def test_the_mean_is_that_of_the_weights(weights, red):
    with torch.device("meta"):
        changes = {"backbone.architecture": "vit_base_patch16_224", "backbone.weights": weights}
        network = Network(with_changes(PRESETS["dinov2-small"], changes).model, "a")
        # The preset resizes to multiples of 14, which this backbone pads to its own patches.
        assert network.backbone(torch.zeros(1, 28, 70, 3))[0].shape[2:] == (2, 5)
    assert network.spec.backbone.pixel_mean[0] == pytest.approx(255 * red)


def test_the_last_stages_learn_and_the_stem_only_after_them():
    backbone = build_backbone(BackboneSpec("test_efficientnet", "", (2, 3, 4)))

    def learning(count):
        backbone.train_last(count)
        return {
            ".".join(name.split(".")[:2])
            for name, weight in backbone.body.named_parameters()
            if weight.requires_grad
        }

    assert (learning(0), learning(2)) == (set(), {"blocks.3", "blocks.4"})
    assert "conv_stem.weight" in learning(5) - learning(4)


@pytest.mark.slow
def test_a_network_of_one_size_says_so_when_given_another(one_batch, tmp_path, cli):
    options = ["--epochs=1", "--val-split=none", "--set=backbone.weights="]
    assert (
        "the only size"
        in cli("train", one_batch, "--backbone=test_vit_relpos", "--out", tmp_path, *options).err
    )
    side = read_header(tmp_path).spec.backbone.fixed_size
    with pytest.raises(frcnn.FrcnnError, match=f"at most {side} pixels"):
        frcnn.load(tmp_path, size=2 * side)


def test_weights_of_another_network_are_refused_by_name(tmp_path):
    save_file({"other": torch.zeros(1)}, tmp_path / "wrong.safetensors")
    with pytest.raises(ModelError, match=r"wrong\.safetensors does not fit.*conv1\.weight"):
        load_pretrained(Network(PRESETS["resnet18-fpn"].model, ["a"]), tmp_path / "wrong.safetensors")


@pytest.mark.parametrize(
    ("architecture", "layer", "message"),
    [
        ("convnext_tinny", 1, "did you mean convnext_tiny"),
        ("resnet18.nothing", 1, "this network's are .*resnet18.a1_in1k"),
        ("test_vit", 99, "no layer 99"),
        ("resnet18", 9, "no layer 9"),
        ("zf", 6, "no layer 6"),
    ],
)
def test_a_backbone_that_cannot_be_built_says_why(architecture, layer, message):
    with pytest.raises(SettingError, match=message):
        build_backbone(BackboneSpec(architecture, "", (layer,)))


@pytest.mark.parametrize("architecture", WIDTHS_AND_DEPTHS)
def test_dinov2_has_the_shapes_and_the_pixel_statistics_of_timms(architecture):
    spec = with_pixel_statistics(BackboneSpec(architecture, "", (WIDTHS_AND_DEPTHS[architecture][1],)))
    with torch.device("meta"):
        ours, theirs = build_backbone(spec), IsotropicBackbone(spec)
    layouts = [[(name, x.shape) for name, x in network.state_dict().items()] for network in (ours, theirs)]
    assert layouts[0] == layouts[1]
    assert ours.body.blocks[0].attn._heads == theirs.body.blocks[0].attn.num_heads
    config = timm.get_pretrained_cfg(architecture)
    assert spec.pixel_mean + spec.pixel_std == pytest.approx(255 * np.array(config.mean + config.std))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(70, 112), (518, 518), (30, 600)])
def test_dinov2_computes_what_timms_does(shape):
    spec = with_pixel_statistics(BackboneSpec("vit_small_patch14_dinov2", "", (1, 2)))
    ours, theirs = build_backbone(spec), IsotropicBackbone(spec)
    generator = torch.Generator().manual_seed(0)
    weights = {name: 0.1 * torch.randn(x.shape, generator=generator) for name, x in ours.state_dict().items()}
    pixels = torch.randint(256, (2, *shape, 3), generator=generator)
    for network in (ours, theirs):
        network.requires_grad_(False).load_state_dict(weights)
    torch.testing.assert_close(ours(pixels), theirs(pixels), atol=1e-4, rtol=0)


def test_training_names_a_licence_that_is_not_permissive(few_shapes, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("FRCNN_HOME", str(tmp_path))
    dataset = frcnn.read_dataset(few_shapes)
    for name in ("convnext_atto.d2_in1k", "convnextv2_atto.fcmae"):
        save_file(timm.create_model(name).state_dict(), tmp_path / f"{name}.safetensors")
        Procedure().first_network(plan_for(dataset, backbone=name))
    [warning] = caplog.messages
    assert "convnextv2_atto.fcmae as cc-by-nc-4.0" in warning


def test_a_backbone_without_weights_learns_in_every_layer(few_shapes):
    plan = plan_for(frcnn.read_dataset(few_shapes), changes={"backbone.weights": ""}, backbone="test_vit")
    preset = plan.after(trained_stages).preset
    network = Network(preset.model, ["cat"])
    network.set_trainable_stages(preset.recipe.trained_stages)
    assert all(weight.requires_grad for weight in network.backbone.parameters())


def test_weights_that_timm_names_by_address_are_loaded(tmp_path, monkeypatch):
    config = timm.models.get_pretrained_cfg("gcvit_xxtiny")
    assert (config.hf_hub_id, preset_around("gcvit_xxtiny", None).model.backbone.weights) == (
        None,
        config.url,
    )

    published = timm.create_model("test_resnet")
    checkpoints = tmp_path / "hub/checkpoints"  # where PyTorch keeps what it has downloaded
    checkpoints.mkdir(parents=True)
    torch.save(published.state_dict(), checkpoints / "mine.pth")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("FRCNN_HOME", str(tmp_path / "home"))
    network = Network(preset_around("test_resnet", None).model, ["cat"])
    load_pretrained(network, pretrained_file(BackboneSpec("test_resnet", "http://127.0.0.1/mine.pth", (1,))))
    assert torch.equal(next(network.backbone.parameters()), next(published.parameters()))


@pytest.mark.parametrize("layers", [(2, 3, 4), (1, 2)])
def test_mobilenet_is_timms(layers):
    torch.manual_seed(0)
    spec = with_pixel_statistics(BackboneSpec("mobilenetv3_large_100", "", layers=layers))
    ours = build_backbone(spec).eval()
    theirs = timm_backbone(spec).eval()
    theirs.load_state_dict(ours.state_dict())
    pixels = 255 * torch.rand(1, 70, 90, 3)
    assert list(ours.state_dict()) == list(theirs.state_dict())  # a stopped run's optimiser goes by the order
    assert (ours.channels, ours.strides) == (theirs.channels, theirs.strides)
    assert list(map(len, ours.stage_parameters())) == list(map(len, theirs.stage_parameters()))
    torch.testing.assert_close(ours(pixels), theirs(pixels))
