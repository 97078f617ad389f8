"""Settings that would do nothing, or that contradict each other."""

from fnmatch import filter as matching
from pathlib import Path

import pytest

import frcnn
from frcnn.config.changes import fields_of, with_changes
from frcnn.config.presets import PRESETS, preset_named
from frcnn.config.recipe import Recipe
from frcnn.config.spec import ModelSpec
from frcnn.model import effects
from frcnn.paper import effects as paper_effects
from frcnn.paper.presets import PAPER_PRESETS

MODEL = Path(__file__).parents[1] / "stored/format-2.safetensors"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backbone.width": 0.5}, "backbone.width would do nothing here; .* vgg16 or zf"),
        ({"head.multibox.priors": 9}, "head.multibox.priors would do nothing"),
        ({"head.multibox": {"priors": 9}}, "head.multibox.priors would do nothing"),
        ({"head.mask_head.channels": 8}, "only with --masks"),
        ({"backbone_learning_rate": 1e-5}, "trained_stages of 1 or more"),
        ({"trained_stages": 1, "cache.views": 2}, "a frozen backbone"),
        ({"distillation.threshold": 0.6}, "--teacher"),
        (
            {"head.rpn.matcher.negative_iou": 0.9},
            "negative_iou is 0.9, but must not be above .*, which is 0.6",
        ),
        ({"head.roi_sampler.matcher.positive_iou": 0.3}, "negative_iou is 0.5, but must not be above"),
    ],
)
def test_training_refuses_them_before_it_writes_anything(settings, message, few_shapes, tmp_path):
    with pytest.raises(frcnn.FrcnnError, match=message):
        frcnn.train(few_shapes, tmp_path / "run", epochs=1, settings=settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["head.rpn.matcher.positive_iou", "head.box_head.dropout"])
def test_a_setting_of_training_is_refused_when_a_model_is_loaded(name):
    with pytest.raises(frcnn.FrcnnError, match=f"{name} would do nothing here; .*frcnn train"):
        frcnn.load(MODEL, settings={name: 0.65})


@pytest.mark.parametrize("name", PRESETS | PAPER_PRESETS)
def test_no_preset_contradicts_itself(name):
    changes = {"learning_rate": 1e-4, "head.nms_iou": 0.4}
    effects.check_for_training(with_changes(preset_named(name), changes), changes, has_teacher=False)


def test_every_rule_names_settings_that_exist():
    names = [*fields_of(ModelSpec), *fields_of(Recipe)]
    needs = (*effects._NEEDS, *paper_effects.NEEDS, effects._WITH_TEACHER)
    patterns = [pattern for need in needs for pattern in need.names.split()]
    patterns += f"{effects._ONLY_IN_TRAINING} {paper_effects.ONLY_IN_TRAINING}".split()
    patterns += [name for pair in effects._LOWER_AND_UPPER for name in pair]
    assert [pattern for pattern in patterns if not matching(names, pattern)] == []
