"""How a run spends its time and its labels."""

import json
import time
from itertools import count
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import frcnn
from frcnn.config.changes import with_changes
from frcnn.config.presets import PRESETS
from frcnn.config.settings import leaves
from frcnn.config.spec import InputSpec
from frcnn.model.network import Network
from frcnn.model.runtime import Runtime
from frcnn.training import validation
from frcnn.training.budget import Budget, Clock
from frcnn.training.data.warming import CacheWarmer, most_instructive_first
from frcnn.training.hooks import has_plateaued
from frcnn.training.plan import input_size
from frcnn.training.plan.options import TrainOptions
from frcnn.training.plan.planner import plan_training
from frcnn.training.plan.train_plan import Choice, TrainPlan
from frcnn.training.validation import Validation, validate
from frcnn.utils.errors import ModelError
from layouts import write_voc
from shapes import SMALL_FROZEN_MODEL

CPU = Runtime.choose("cpu", "float32")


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
    progress = [
        Clock(Budget(), seconds).progress(0, cooldown=(100, 0.2)) for seconds in (100, 112.5, 125, 999)
    ]
    assert progress == pytest.approx([0.2, 0.6, 1, 1], abs=0.01)


def test_a_share_is_of_the_time_that_is_left_and_ends_with_the_whole():
    budget = Budget.of(minutes=10).with_elapsed(200)
    assert budget.share(0.25).seconds_left() == pytest.approx(100, abs=1)
    assert budget.with_elapsed(601).share(0.25).is_spent
    assert budget.share(0.5, spent=200).seconds_left() == pytest.approx(100, abs=1)
    assert not Budget.of(epochs=1).share(0.01).timed


def score_as(monkeypatch, scores):
    """Make validation give these APs in turn."""
    scores = iter(scores)

    def validated_as(*arguments):
        return Validation({"val_loss": 1, "AP50": 1, "AP": next(scores)}, validate(*arguments).held_out)

    monkeypatch.setattr(validation, "validate", validated_as)


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_run_that_is_stopped_while_it_caches_keeps_its_clock(few_shapes, tmp_path, monkeypatch):
    def stopped_after_five_minutes(*_):
        monotonic = time.monotonic
        monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 300)
        raise KeyboardInterrupt

    options = {"settings": SMALL_FROZEN_MODEL, "minutes": 10, "resume": True, "on_epoch": lambda _: True}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CacheWarmer, "cache", stopped_after_five_minutes)
        frcnn.train(few_shapes, tmp_path, **options)
    frcnn.train(few_shapes, tmp_path, **options)
    assert 300 < json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[0])["seconds"] < 400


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


def planned(data, **options):
    options = TrainOptions(**options)
    return plan_training(frcnn.read_dataset(data), options, Budget.of(options.epochs), CPU)


def time_views_as(monkeypatch, views_of):
    """Have the trials say that there is time for `views_of(spec, size)` views."""
    monkeypatch.setattr(input_size, "_network", lambda plan, spec: spec)
    monkeypatch.setattr(input_size, "_affordable_views", lambda plan, spec, size: views_of(spec, size))


def plan_of(images, side, changes=None):
    """A timed plan of the default preset, whose input has been fitted."""
    preset = with_changes(PRESETS["dinov2-small"], {"input.long_side": side, **(changes or {})})
    return TrainPlan(TrainOptions(changes=changes or {}), Budget.of(), CPU, preset, range(images), ())


@pytest.mark.parametrize(
    ("images", "seconds", "side"),
    [(800, 288, 600), (50, 18, 600), (5, 18, 600), (5, 1, 400), (5, 9999, 900)],
)
def test_the_input_is_as_large_as_the_time_allows_and_no_larger_for_a_few_photos(
    images, seconds, side, monkeypatch
):
    # A view of 600 pixels takes 0.36 seconds, so that 50 take 18.
    time_views_as(monkeypatch, lambda spec, size: seconds / (size.long_side / 1000) ** 2)
    chosen = input_size._affordable_input(plan_of(images, 500), InputSpec(900, size_divisor=10))
    assert chosen.long_side == side


def scaled_preset(monkeypatch, usual_views, images, side, changes=None):
    """The choice on a machine where a view's time grows with the arithmetic and as the side's 2.5th power."""

    def affordable_views(spec, size):
        cost = 4 if "base" in spec.backbone.weights else 1
        return usual_views / cost / (size.long_side / 518) ** 2.5

    time_views_as(monkeypatch, affordable_views)
    return plan_of(images, side, changes).after(input_size.stronger_backbone)


@pytest.mark.parametrize(
    ("views", "images", "wanted_side", "weights", "blocks", "side"),
    [
        (8000, 199, 518, "small", 12, 518),
        (4499, 200, 518, "small", 12, 518),
        (4501, 200, 518, "base", 12, 518),
        (8000, 1000, 518, "base", 12, 518),
        (8000, 1001, 518, "small", 12, 518),
        (8000, 1001, 420, "base", 12, 420),
        (8000, 500, 812, "base", 12, 686),  # four views of each at 518 pixels, and so two at 518 * 2**0.4
        (8000, 500, 1036, "small", 12, 1036),  # such small objects need their pixels more
    ],
)
def test_the_backbone_grows_with_the_views_that_there_is_time_for(
    views, images, wanted_side, weights, blocks, side, monkeypatch
):
    monkeypatch.setattr(input_size, "fetch", Path)
    spec = scaled_preset(monkeypatch, views, images, wanted_side).model
    assert (spec.backbone.weights, max(spec.backbone.layers)) == (f"facebook/dinov2-{weights}", blocks)
    assert spec.input.long_side == side


def test_scaling_up_leaves_the_users_settings_alone(monkeypatch):
    monkeypatch.setattr(input_size, "fetch", Path)
    assert scaled_preset(monkeypatch, 8000, 500, 812, {"input.long_side": 812}).model.input.long_side == 812
    assert scaled_preset(monkeypatch, 8000, 500, 812).recipe.cache.time_fraction == 0.7
    assert (
        scaled_preset(
            monkeypatch, 8000, 500, 812, {"cache": {"time_fraction": 0.4}}
        ).recipe.cache.time_fraction
        == 0.4
    )


def test_the_reason_for_a_size_survives_a_stronger_backbone_and_a_size_that_stays(monkeypatch):
    monkeypatch.setattr(input_size, "fetch", Path)
    first = Choice({"input.long_side": 812}, "It was so.", explains=("input.long_side",))
    time_views_as(monkeypatch, lambda spec, size: 8000 if "small" in spec.backbone.weights else 1001)
    plan = plan_of(500, 812).with_choice(first).after(input_size.stronger_backbone)
    # 0.7 of 812 is 568, and the nearest multiple of 14 is 574.
    expected = "It was so. There is time for all twelve blocks of DINOv2-B at 574 pixels,"
    assert plan.reasons["input.long_side"].startswith(expected)


def test_a_backbone_that_cannot_be_downloaded_gives_way_to_the_default(monkeypatch, caplog):
    def only_the_small_one(weights):
        if "base" in weights:
            raise ModelError(f"{weights} could not be downloaded")

    monkeypatch.setattr(input_size, "fetch", only_the_small_one)
    assert scaled_preset(monkeypatch, 1e6, 200, 518).model.backbone.weights == "facebook/dinov2-small"
    assert "DINOv2-B, but facebook/dinov2-base could not be downloaded" in caplog.text


@pytest.mark.parametrize(
    "options",
    [{}, {"preset": "dinov2-small"}, {"epochs": 1}, {"changes": {"backbone.layers": [3, 6, 9]}}],
)
def test_a_run_scales_up_only_what_the_user_left_to_it(options, few_shapes, monkeypatch, capsys):
    monkeypatch.setattr(input_size, "fetch", Path)
    monkeypatch.setattr(input_size, "_MIN_IMAGES_FOR_BASE", 1)
    time_views_as(monkeypatch, lambda *_: 5000)
    plan = planned(few_shapes, **options)
    assert ("base" in plan.model.backbone.weights) == (not options)
    assert ("time for all twelve blocks of DINOv2-B" in capsys.readouterr().err) == (not options)


@pytest.mark.parametrize(
    ("options", "views", "zoom"),
    [
        ({}, 16, 3),
        ({"changes": {"augmentation.zoom": 1}}, 4, 1),
        ({"epochs": 1}, 4, 1.35),
        ({"val_split": "none"}, 4, 1.35),  # which makes eleven images of the eight
    ],
)
def test_a_handful_of_photos_gets_more_and_stronger_views(options, views, zoom, few_shapes):
    recipe = planned(
        few_shapes, **options | {"changes": SMALL_FROZEN_MODEL | options.get("changes", {})}
    ).recipe
    assert (recipe.cache.views, recipe.augmentation.zoom) == (views, zoom)


def test_a_plan_says_why_it_changed_each_setting_and_leaves_the_users_alone(few_shapes):
    def values(preset):
        return leaves(msgspec.to_builtins(preset.model) | msgspec.to_builtins(preset.recipe))

    plan = planned(few_shapes, epochs=1, changes={"head.anchors.ratios": [1]})
    asked = values(plan.options.asked_preset())
    assert plan.reasons.keys() == {
        name for name, value in values(plan.preset).items() if value != asked[name]
    }
    # Twice the images' own 160 pixels, to the nearest multiple of 14.
    assert plan.reasons["input.long_side"] == "The objects call for a long side of 322 pixels."
    assert plan.model.head.anchors.ratios == (1,)
