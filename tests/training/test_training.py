import json
import re
import time
from itertools import count

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import frcnn
from frcnn.config.changes import with_changes
from frcnn.config.presets import PRESETS
from frcnn.model.backbones.base import Backbone
from frcnn.model.network import Network
from frcnn.model.pooler import Rois
from frcnn.model.two_stage.head import TwoStageHead
from frcnn.training import smaller_size
from frcnn.weights.transfer import start_from
from networks import noise
from shapes import CLASSES, SMALL_FROZEN_MODEL, SMALL_MODEL


def train_frozen(data, out, changes=None, **options):
    options = {"epochs": 4, "device": "cpu", "precision": "float32"} | options
    frcnn.train(data, out, preset="dinov2-small", settings=SMALL_FROZEN_MODEL | (changes or {}), **options)
    return load_file(out / "model.safetensors")


def same(a, b):
    return all(torch.equal(a[name], b[name]) for name in a)


def log_of(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def test_a_small_model_learns_the_shapes(shapes, detector):
    scores = frcnn.evaluate(shapes, detector, split="test")
    assert detector.classes == CLASSES
    assert scores.summary["AP50"] > 0.85
    assert scores.summary["AP"] > 0.5


@pytest.mark.slow
def test_the_default_design_learns_the_shapes_on_cached_features_at_a_fitted_size(shapes, tmp_path, capsys):
    # The backbone has its real weights, and only its depth and the neck's width are cut down, to save time.
    detector = frcnn.train(
        shapes,
        tmp_path,
        epochs=3,
        settings={"backbone.layers": [1, 2, 3], "neck.inner_channels": 64, "cache.views": 1},
    )
    assert "Cached 96 views of 96 training images" in capsys.readouterr().err
    settings = json.loads((tmp_path / "settings.json").read_text())
    assert settings["model"]["input"]["long_side"] == 322  # twice the images' own 160, in patches of 14
    assert settings["recipe"]["trained_stages"] == 0
    assert frcnn.evaluate(shapes, detector).summary["AP50"] > 0.85


def test_the_model_file_holds_the_best_weights(shapes, run, detector):
    best = max(record["AP"] for record in log_of(run))
    assert frcnn.evaluate(shapes, detector, split="val").summary["AP"] == pytest.approx(best, abs=1e-4)


def test_a_run_leaves_its_settings_log_and_pictures(run):
    names = {"model.safetensors", "settings.json", "metrics.jsonl", "curves.png", "predictions"}
    assert {path.name for path in run.iterdir()} == names
    settings = json.loads((run / "settings.json").read_text())
    assert (settings["format_version"], settings["model"]["input"]["long_side"]) == (3, 128)
    assert [record["epoch"] for record in log_of(run)] == list(range(1, 15))
    assert all({"loss", "val_loss", "AP50"} <= record.keys() for record in log_of(run))
    pictures = [Image.open(path) for path in (run / "predictions").iterdir()]
    assert len(pictures) == 8
    assert all(picture.width > picture.height for picture in pictures)


def test_a_run_never_overwrites_a_model(shapes, run):
    with pytest.raises(frcnn.FrcnnError, match="holds a trained model already"):
        frcnn.train(shapes, run)


@pytest.mark.slow
def test_the_seed_decides_the_weights_and_the_place_of_the_cache_does_not(few_shapes, tmp_path):
    in_memory = train_frozen(few_shapes, tmp_path / "memory")
    assert same(in_memory, train_frozen(few_shapes, tmp_path / "disk", {"cache.memory_gb": 0}))
    assert not same(in_memory, train_frozen(few_shapes, tmp_path / "other", seed=1))


@pytest.mark.slow
@pytest.mark.parametrize(("gigabytes", "passes"), [(1, 2 * 8 + 3 + 8), (0, 1 + 1 + 4 * (8 + 3) + 3 + 8 + 3)])
def test_a_frozen_backbone_runs_again_only_on_what_was_not_cached(
    gigabytes, passes, few_shapes, tmp_path, monkeypatch
):
    # Four epochs have two views of 8 images, and 3 are validated on and at the end drawn.
    # The scores are calibrated on those 3, and on the 8 upside down.
    # With no room, one of each is tried.
    calls, features = count(), Backbone.forward
    monkeypatch.setattr(Backbone, "forward", lambda *given: (next(calls), features(*given))[1])
    changes = {"cache.memory_gb": gigabytes, "cache.disk_gb": 0, "repeat_factor_threshold": 0}
    train_frozen(few_shapes, tmp_path, changes)
    assert next(calls) == passes


@pytest.mark.slow
@pytest.mark.parametrize("settings", [SMALL_MODEL, SMALL_FROZEN_MODEL])
def test_a_timed_run_uses_its_time_and_no_more(settings, shapes, tmp_path, monkeypatch):
    # A made-up clock, on which each pass of the neck takes a quarter of a second.
    start, maps = time.monotonic(), Network.feature_maps
    now = [start]

    def slow_maps(network, features):
        now[0] += 0.25
        return maps(network, features)

    monkeypatch.setattr(Network, "feature_maps", slow_maps)
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    preset = "resnet18-fpn" if settings is SMALL_MODEL else "dinov2-small"
    frcnn.train(shapes, tmp_path, preset=preset, settings=settings, minutes=0.5)
    assert 25 < now[0] - start <= 30


@pytest.mark.parametrize("good_steps", [0, 5])
def test_a_loss_that_stays_non_finite_stops_the_run(good_steps, few_shapes, tmp_path, monkeypatch):
    steps, losses = count(), TwoStageHead.losses

    def failing(*given):
        factor = np.nan if torch.is_grad_enabled() and next(steps) >= good_steps else 1
        return {name: factor * loss for name, loss in losses(*given).items()}

    monkeypatch.setattr(TwoStageHead, "losses", failing)
    with pytest.raises(frcnn.FrcnnError, match=r"not finite.*train\d\.png") as error:
        train_frozen(few_shapes, tmp_path, epochs=20)
    if good_steps:
        assert str(tmp_path / "model.safetensors") in str(error.value)
        assert all(tensor.isfinite().all() for tensor in load_file(tmp_path / "model.safetensors").values())


def test_one_bad_step_is_skipped(few_shapes, tmp_path, monkeypatch):
    steps, losses = count(), TwoStageHead.losses

    def failing_once(*given):
        factor = np.inf if next(steps) == 0 else 1
        return {name: factor * loss for name, loss in losses(*given).items()}

    monkeypatch.setattr(TwoStageHead, "losses", failing_once)
    assert all(tensor.isfinite().all() for tensor in train_frozen(few_shapes, tmp_path).values())


@pytest.mark.slow
@pytest.mark.parametrize("bad_step", [0, 1, 3])
def test_one_bad_step_that_is_a_whole_epoch_does_not_end_the_run(bad_step, few_shapes, tmp_path, monkeypatch):
    steps, losses = count(), TwoStageHead.losses

    def failing_once(*given):
        factor = np.nan if torch.is_grad_enabled() and next(steps) == bad_step else 1
        return {name: factor * loss for name, loss in losses(*given).items()}

    monkeypatch.setattr(TwoStageHead, "losses", failing_once)
    weights = train_frozen(few_shapes, tmp_path, {"batch_size": 64})
    assert all(tensor.isfinite().all() for tensor in weights.values())
    assert log_of(tmp_path)[-1]["epoch"] == 4


def test_without_validation_all_but_the_test_images_are_learned(few_shapes, tmp_path):
    train_frozen(few_shapes, tmp_path, val_split="none", epochs=1)
    assert json.loads((tmp_path / "settings.json").read_text())["training_images"] == 8 + 3
    assert "AP" not in log_of(tmp_path)[0]


@pytest.mark.slow
def test_a_later_run_finds_its_features_in_a_shared_cache(few_shapes, tmp_path, monkeypatch):
    changes = {"cache.folder": str(tmp_path / "cache"), "augmentation.mirror_features": True}
    first, calls, features = (
        train_frozen(few_shapes, tmp_path / "first", changes),
        count(),
        Backbone.forward,
    )
    monkeypatch.setattr(Backbone, "forward", lambda *given: (next(calls), features(*given))[1])
    assert same(first, train_frozen(few_shapes, tmp_path / "second", changes))
    assert next(calls) == 8  # which are upside down, to calibrate the scores
    train_frozen(few_shapes, tmp_path / "other weights", changes, seed=1, epochs=1)
    assert next(calls) == 8 + 1 + 8 + 3 + 8


def test_a_run_that_starts_from_a_model_keeps_its_design_and_what_it_knows(few_shapes, shapes, run, tmp_path):
    detector = frcnn.train(few_shapes, tmp_path, weights=run, epochs=1, precision="float32")
    assert frcnn.evaluate(shapes, detector).summary["AP50"] > 0.8
    with pytest.raises(frcnn.FrcnnError, match="is built on test_resnet"):
        frcnn.train(few_shapes, tmp_path / "other", weights=run, preset="resnet18-fpn", epochs=1)


@pytest.mark.parametrize("class_specific", [False, True])
def test_classes_that_share_a_name_keep_their_rows(class_specific):
    spec = with_changes(
        PRESETS["resnet18-fpn"], SMALL_MODEL | {"head.box_head.class_specific_boxes": class_specific}
    ).model
    source, network = Network(spec, ["cat", "Dog", "hen"]), Network(spec, ["dog", "fox"])
    start_from(network, source, "source")
    batch, rois = noise(64, 64), Rois.of([torch.tensor([[8.0, 8, 40, 50]])])
    (old_logits, old_deltas), (logits, deltas) = (
        model.head.box_outputs(model.feature_maps(batch), rois) for model in (source, network)
    )
    dog, old_dog = (1, 2) if class_specific else (0, 0)
    torch.testing.assert_close(
        (logits[0, :2], deltas[0, dog]), (old_logits[0, [0, 2]], old_deltas[0, old_dog])
    )
    assert not torch.isclose(logits[0, 2], old_logits[0]).any()


def test_a_run_at_a_slow_size_says_what_a_smaller_one_would_cost(run, shapes, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(smaller_size, "_SLOW_SIDE", 128)
    settings = {"fits_data": True, "input.long_side": 128}
    frcnn.train(shapes, tmp_path, weights=run, epochs=1, settings=settings, precision="float32")
    said = " ".join(capsys.readouterr().err.split())
    figures = re.search(
        r"With --size 96, .* on 12 validation images goes from (\S+) to (\S+)\.", said
    ).groups()
    for figure, size in zip(figures, (128, 96), strict=True):
        scores = frcnn.evaluate(shapes, frcnn.load(tmp_path, size=size, precision="float32"), split="val")
        assert float(figure) == pytest.approx(scores.summary["AP"], abs=0.002)
