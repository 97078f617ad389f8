"""The models that ship. The larger one's backbone is downloaded on first use."""

import json
import subprocess
import sys

import pytest
from huggingface_hub.errors import LocalEntryNotFoundError
from PIL import Image
from safetensors.torch import load_file

import frcnn
from frcnn.api.conversion import SAMPLE_PHOTO
from frcnn.config.changes import with_changes
from frcnn.config.presets import PRESETS
from frcnn.model.network import Network
from frcnn.training.plan.options import TrainOptions
from frcnn.weights import hub, model_file
from frcnn.weights.model_file import read_header
from frcnn.weights.sources import BUILT_IN_FAST_PATH, BUILT_IN_PATH


@pytest.fixture(scope="module")
def builtin():
    return frcnn.load(device="cpu", precision="float32")


def test_it_is_small_and_is_what_its_preset_trains():
    assert BUILT_IN_PATH.stat().st_size <= 15e6
    assert not any(name.startswith("backbone.") for name in load_file(BUILT_IN_PATH))
    spec = read_header(BUILT_IN_PATH).spec
    assert spec.backbone.pixel_mean == pytest.approx([255 * 0.485, 255 * 0.456, 255 * 0.406])
    assert (
        with_changes(spec, {"backbone.pixel_mean": None, "backbone.pixel_std": None})
        == PRESETS["dinov2-coco"].model
    )


@pytest.mark.slow
def test_a_man_and_his_dog_are_one_of_each(builtin, shared):
    found = builtin.detect(shared / "data/voc2007-sample/JPEGImages/000001.jpg")
    assert found.counts() == {"person": 1, "dog": 1}


def test_the_fast_one_needs_no_download_and_fits_the_wheel(builtin, monkeypatch):
    assert BUILT_IN_PATH.stat().st_size + BUILT_IN_FAST_PATH.stat().st_size < 18e6
    spec = read_header(BUILT_IN_FAST_PATH).spec
    without_statistics = with_changes(spec, {"backbone.pixel_mean": None, "backbone.pixel_std": None})
    assert without_statistics == PRESETS["fast-voc"].model == PRESETS["fast"].model
    monkeypatch.delattr(model_file, "fetch_checked")
    fast = frcnn.load("builtin-fast", precision="float32")
    assert fast.classes == builtin.classes
    assert fast.detect(SAMPLE_PHOTO).names == ["person"]


@pytest.mark.parametrize(
    ("asked", "first_model"),
    [
        (TrainOptions("fast"), "builtin-fast"),
        (TrainOptions("fast", {"head.convolutions": 2}), "builtin-fast"),
        (TrainOptions("fast", {"backbone_learning_rate": 1e-4}), "builtin-fast"),
        (TrainOptions("fast", weights="mine"), "mine"),
        (
            TrainOptions("fast", {"backbone": {"architecture": "resnet18", "weights": "", "layers": [3, 4]}}),
            None,
        ),
        (TrainOptions("fast", {"backbone.weights": ""}), None),
        (TrainOptions("fast", backbone="resnet18"), None),
        (TrainOptions("fast-voc"), None),
        (TrainOptions(), "builtin"),
        (TrainOptions("dinov2-small"), "builtin"),
        (TrainOptions(changes={"backbone.layers": [3, 6, 9]}), None),
        (TrainOptions("dinov2-base"), None),
        (TrainOptions("dinov2-voc"), None),
    ],
)
def test_two_presets_start_from_a_built_in_model_unless_their_backbone_is_changed(asked, first_model):
    assert asked.first_model(asked.asked_preset().model.backbone) == first_model


def test_a_run_that_has_found_time_for_a_wider_backbone_starts_afresh():
    assert TrainOptions().first_model(PRESETS["dinov2-base"].model.backbone) is None


def test_the_default_design_takes_over_every_layer_of_the_built_in_model(builtin):
    network = Network(PRESETS["dinov2-small"].model, builtin.classes)
    shapes = {name: tensor.shape for name, tensor in network.state_dict().items()}
    shipped = {name: tensor.shape for name, tensor in load_file(BUILT_IN_PATH).items() if "mask" not in name}
    assert shipped == {name: shape for name, shape in shapes.items() if not name.startswith("backbone.")}


def test_a_fast_model_is_not_chosen_by_a_handful_of_validation_images():
    for asked in (TrainOptions("fast"), TrainOptions(None, weights="builtin-fast")):
        assert asked.asked_preset().recipe.min_validation_images == 10


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--size=224"], ["--model=builtin-fast"]])
def test_detect_needs_no_model_and_none_of_the_slow_imports(flags):
    command = [sys.executable, "-X", "importtime", "-m", "frcnn", "detect", SAMPLE_PHOTO, "--json"]
    done = subprocess.run([*command, *flags, "--device", "cpu"], capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["detections"][0]["class"] == "person"
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert imported & {"torch", "timm", "torchvision", "torch._dynamo", "sympy"} == {"torch"}


@pytest.mark.slow
def test_the_fast_models_process_ends_without_a_librarys_complaints():
    command = [sys.executable, "-m", "frcnn", "detect", SAMPLE_PHOTO, "--model", "builtin-fast"]
    done = subprocess.run([*command, "--device=cpu", "--precision=float32"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.slow
def test_it_draws_outlines_only_when_asked(builtin):
    plain, masked = (
        builtin.detect(SAMPLE_PHOTO),
        frcnn.load(masks=True, precision="float32").detect(SAMPLE_PHOTO),
    )
    assert plain.masks is None
    assert plain.boxes == pytest.approx(masked.boxes, abs=0.01)
    (mask,) = masked.of("person").masks
    # Her face and her suit, and then the flag and the wall on either side of her head.
    assert [mask[y, x] for x, y in [(225, 115), (190, 330), (60, 60), (330, 70)]] == [
        True,
        True,
        False,
        False,
    ]


def test_a_blank_image_holds_nothing_and_a_smaller_input_still_finds_a_person(builtin):
    assert len(builtin.detect(Image.new("RGB", (300, 100), "white"))) == 0
    assert frcnn.load(size=224).detect(SAMPLE_PHOTO).names == ["person"]


@pytest.mark.parametrize("size", [5, 5000])
def test_a_size_out_of_range_is_refused(size):
    with pytest.raises(frcnn.FrcnnError, match=f"size must be from 16 to 4,096 pixels, not {size}"):
        frcnn.load(size=size)


@pytest.mark.slow
def test_its_score_has_not_dropped(builtin, shared):
    scores = frcnn.evaluate(shared / "data/voc2007-sample", builtin, protocol="voc2007")
    assert scores.summary["mAP"] >= 0.897  # 0.908 as shipped; the margin is for processors' rounding


@pytest.mark.slow
def test_without_a_network_it_says_what_to_fetch_and_where_to_put_it(tmp_path, monkeypatch):
    def unreachable(*_, **__):
        raise LocalEntryNotFoundError("as the hub's client does without a network")

    downloaded, place = hub.fetch("facebook/dinov2-small"), tmp_path / "dinov2-small.safetensors"
    monkeypatch.setenv("FRCNN_HOME", str(tmp_path))
    monkeypatch.setattr(hub, "try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr(hub, "hf_hub_download", unreachable)
    with pytest.raises(frcnn.FrcnnError, match=f"Fetch .*facebook/dinov2-small.* save it as {place}"):
        frcnn.load()
    place.write_bytes(downloaded.read_bytes()[:-1] + b"!")
    with pytest.raises(frcnn.FrcnnError, match=f"{place} is not the facebook/dinov2-small"):
        frcnn.load()
    place.write_bytes(downloaded.read_bytes())
    assert "person" in frcnn.load().classes
