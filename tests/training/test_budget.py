"""How a run spends its time and its labels."""

import time
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import frcnn
from frcnn.config.changes import with_changes
from frcnn.config.presets import PRESETS
from frcnn.config.spec import InputSpec
from frcnn.model.network import Network
from frcnn.training import design, loop, pacing, run, scaling
from frcnn.training.data.selection import most_instructive_first
from frcnn.training.plateau import Cooldown, has_plateaued
from frcnn.training.validation import Validation, validate
from frcnn.utils.errors import ModelError
from layouts import write_voc
from shapes import SMALL_FROZEN_MODEL


def validated(*scores, every=1):
    return [{"epoch": every * number, "AP": score} for number, score in enumerate(scores, 1)]


@pytest.mark.parametrize(
    ("records", "patience", "expected"),
    [
        (validated(0.1, 0.5, *[0.5] * 8), 6, True),
        (validated(0.1, 0.5, *[0.5] * 7, 0.501), 6, True),  # which is noise
        (validated(0.1, 0.5, *[0.5] * 7, 0.51), 6, False),
        (validated(0.1, 0.5, *[0.5] * 8), 9, False),
        (validated(0.1, 0.5, *[0.5] * 8), 0, False),
        (validated(*[0.1] * 10, 0.5, *[0.5] * 8), 6, False),  # the best came in the later half
        (validated(0.5, 0.5, 0.4, 0.4, every=50), 6, False),  # two validations say too little
        (validated(*[0] * 30), 6, False),
        ([{"epoch": 100}], 6, False),
    ],
)
def test_what_counts_as_a_plateau(records, patience, expected):
    assert has_plateaued(records, patience) == expected


def test_a_cooldown_finishes_the_schedule_in_a_quarter_of_the_time_so_far():
    cooldown = Cooldown(seconds=100, progress=0.2)
    assert [cooldown.progress_at(seconds) for seconds in (100, 112.5, 125, 999)] == pytest.approx(
        [0.2, 0.6, 1, 1]
    )


def score_as(monkeypatch, scores):
    """Make validation give these APs in turn."""
    scores = iter(scores)

    def validated_as(*arguments):
        return Validation({"val_loss": 1, "AP50": 1, "AP": next(scores)}, validate(*arguments).case)

    monkeypatch.setattr(loop, "validate", validated_as)


@pytest.mark.parametrize("is_improving", [False, True])
def test_a_timed_run_ends_early_only_when_it_has_stopped_improving(
    is_improving, few_shapes, tmp_path, monkeypatch, capsys
):
    # A made-up clock, on which each step takes a second.
    start, maps = time.monotonic(), Network.feature_maps
    now = [start]

    def slow_maps(network, batch):
        now[0] += torch.is_grad_enabled()
        return maps(network, batch)

    monkeypatch.setattr(Network, "feature_maps", slow_maps)
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    score_as(monkeypatch, count(0.3, 0.01 * is_improving))
    settings = {"patience": 3, "min_validation_images": 0, "batch_size": 64, "cache.views": 1}
    frcnn.train(few_shapes, tmp_path, settings=SMALL_FROZEN_MODEL | settings, minutes=0.5)
    assert ("has stopped improving" in capsys.readouterr().err) != is_improving
    # Nine validations put five in the later half, and the cooldown takes a quarter as long again.
    assert now[0] - start == pytest.approx(27 if is_improving else 12, abs=1)


@pytest.mark.parametrize(("min_images", "saves"), [(3, 1), (4, 2)])
def test_too_few_validation_images_do_not_pick_the_weights(
    min_images, saves, few_shapes, tmp_path, monkeypatch, capsys
):
    score_as(monkeypatch, [0.9, 0.1])
    snapshots = []
    frcnn.train(
        few_shapes,
        tmp_path,
        epochs=2,
        settings=SMALL_FROZEN_MODEL | {"min_validation_images": min_images},
        on_epoch=lambda _: snapshots.append(load_file(tmp_path / "model.safetensors")["neck.project.bias"]),
    )
    assert len(torch.stack(snapshots).unique(dim=0)) == saves
    assert ("the last are kept" in capsys.readouterr().err) == (saves == 2)


def test_images_are_drawn_by_their_share_of_each_class(tmp_path):
    box = (0, 0, 9, 9)
    write_voc(tmp_path, {"a": [("ant", *box)], "b": [("ant", *box)] * 9, "c": [("bee", *box)], "d": []})
    samples, rng = frcnn.read_dataset(tmp_path).samples, np.random.default_rng(0)
    orders = np.array([most_instructive_first(samples, rng) for _ in range(3000)])
    assert (np.sort(orders) == range(4)).all()
    # The ants' weight is shared 1 to 3, and every image gets a tenth of the mean weight besides.
    weights = np.array([0.25, 0.75, 1, 0]) + 0.05
    assert np.bincount(orders[:, 0]) / 3000 == pytest.approx(weights / weights.sum(), abs=0.025)
    assert most_instructive_first(samples[3:], rng) == [0]


@pytest.mark.parametrize(
    ("images", "seconds", "side"),
    [(800, 288, 600), (200, 72, 600), (5, 72, 600), (5, 1, 400), (5, 9999, 900)],
)
def test_the_input_is_as_large_as_the_time_allows_and_no_larger_for_a_few_photos(
    images, seconds, side, monkeypatch
):
    # A view of 600 pixels takes 0.36 seconds, so that 200 take 72.
    monkeypatch.setattr(pacing, "_seconds_for_a_view", lambda size, *_: (size.long_side / 1000) ** 2)
    network = SimpleNamespace(spec=SimpleNamespace(input=InputSpec(500)))
    chosen = pacing.affordable_input(InputSpec(900, size_divisor=10), network, None, range(images), seconds)
    assert chosen.long_side == side


def scaled_preset(usual_views, images, side, changes=None):
    """The choice on a machine where a view's time grows with the arithmetic and as the side's 2.5th power."""

    def affordable_views(spec):
        cost = max(spec.backbone.layers) / 9 * (3 if "base" in spec.backbone.weights else 1)
        return usual_views / cost / (spec.input.long_side / 518) ** 2.5

    preset = with_changes(PRESETS["dinov2-small"], {"input.long_side": side, **(changes or {})})
    return scaling.with_strongest_backbone(preset, changes or {}, images, affordable_views)


@pytest.mark.parametrize(
    ("views", "images", "wanted_side", "weights", "blocks", "side"),
    [
        (3999, 20, 518, "small", 9, 518),
        (4001, 20, 518, "small", 12, 518),
        (6001, 20, 518, "base", 12, 518),
        (8000, 1000, 518, "base", 12, 518),
        (8000, 1001, 518, "small", 12, 518),
        (8000, 2001, 518, "small", 9, 518),
        (8000, 1001, 420, "base", 12, 420),
        (8000, 500, 812, "base", 12, 686),  # four views of each at 518 pixels, and so two at 518 * 2**0.4
        (8000, 500, 1036, "small", 9, 1036),  # such small objects need their pixels more
    ],
)
def test_the_backbone_grows_with_the_views_that_there_is_time_for(
    views, images, wanted_side, weights, blocks, side, monkeypatch
):
    monkeypatch.setattr(scaling, "fetch", Path)
    spec = scaled_preset(views, images, wanted_side).model
    assert (spec.backbone.weights, max(spec.backbone.layers)) == (f"facebook/dinov2-{weights}", blocks)
    assert spec.input.long_side == side


def test_scaling_up_leaves_the_users_settings_alone(monkeypatch):
    monkeypatch.setattr(scaling, "fetch", Path)
    assert scaled_preset(8000, 500, 812, {"input.long_side": 812}).model.input.long_side == 812
    assert scaled_preset(8000, 500, 812).recipe.cache.time_fraction == 0.7
    assert scaled_preset(8000, 500, 812, {"cache": {"time_fraction": 0.4}}).recipe.cache.time_fraction == 0.4


def test_a_backbone_that_cannot_be_downloaded_gives_way_to_the_next(monkeypatch, caplog):
    def only_the_small_one(weights):
        if "base" in weights:
            raise ModelError(f"{weights} could not be downloaded")

    monkeypatch.setattr(scaling, "fetch", only_the_small_one)
    assert scaled_preset(1e6, 20, 518).model.backbone.weights == "facebook/dinov2-small"
    assert "DINOv2-B, but facebook/dinov2-base could not be downloaded" in caplog.text


@pytest.mark.parametrize(
    ("options", "blocks"),
    [
        ({}, 12),
        ({"preset": "dinov2-small"}, 9),
        ({"epochs": 1}, 9),
        ({"settings": {"backbone.layers": [2]}}, 2),
        ({"settings": {"backbone.layers": [3, 6, 9]}}, 9),
    ],
)
def test_a_run_scales_up_only_what_the_user_left_to_it(
    options, blocks, few_shapes, tmp_path, monkeypatch, capsys
):
    def stop_with_the_design(spec, *_):
        raise InterruptedError(spec)

    monkeypatch.setattr(design, "affordable_views", lambda *_: 5000)
    monkeypatch.setattr(run, "first_network", stop_with_the_design)
    with pytest.raises(InterruptedError) as stopped:
        frcnn.train(few_shapes, tmp_path, **options)
    assert max(stopped.value.args[0].backbone.layers) == blocks
    messages = capsys.readouterr().err
    assert ("time for all twelve blocks of DINOv2-S" in messages) == (blocks == 12)
    assert ("--weights builtin" in messages) == ("preset" not in options)


@pytest.mark.parametrize(
    ("options", "views", "zoom"),
    [
        ({}, 16, 3),
        ({"settings": {"augmentation.zoom": 1}}, 4, 1),
        ({"epochs": 1}, 4, 1.35),
        ({"val_split": "none"}, 4, 1.35),  # which makes eleven images of the eight
    ],
)
def test_a_handful_of_photos_gets_more_and_stronger_views(
    options, views, zoom, few_shapes, tmp_path, monkeypatch
):
    def stop_with_the_recipe(network, runtime, recipe, *_):
        raise InterruptedError(recipe)

    monkeypatch.setattr(run, "Feed", stop_with_the_recipe)
    options = options | {"settings": SMALL_FROZEN_MODEL | options.get("settings", {})}
    with pytest.raises(InterruptedError) as stopped:
        frcnn.train(few_shapes, tmp_path, **options)
    recipe = stopped.value.args[0]
    assert (recipe.cache.views, recipe.augmentation.zoom) == (views, zoom)
