import pytest

from frcnn.config.changes import fields_of, with_changes
from frcnn.config.presets import DEFAULT_PRESET, PRESETS
from frcnn.config.recipe import Recipe
from frcnn.config.spec import ModelSpec
from frcnn.paper.presets import PAPER_PRESETS
from frcnn.utils.errors import SettingError


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("head.nms_iou", 2, "head.nms_iou must be a number that is at least 0 and at most 1, not 2"),
        ("patience", 1.5, "patience must be a whole number that is at least 0, not 1.5"),
        ("held_out_fraction", 1, "must be a number that is at least 0 and below 1, not 1"),
        ("workers", -1, "at most 256 or null, not -1"),
        ("augmentation.mirror", "maybe", 'must be true or false, not "maybe"'),
        (
            "augmentation.scales",
            [0.5, 3],
            "each item a number that is at least 0.1 and at most 1, not [0.5, 3]",
        ),
        ("head", "retina", 'not "retina"'),
        ("input", {"side": 1}, "input has no side"),
        ("backbone", {}, "backbone needs its architecture"),
        ("input.tile", 3, "a tile must measure 64 pixels or more"),
    ],
)
def test_a_refusal_says_what_the_setting_takes(name, value, message):
    with pytest.raises(SettingError) as refusal:
        with_changes(PRESETS[DEFAULT_PRESET], {name: value})
    assert message in str(refusal.value)


@pytest.mark.slow
@pytest.mark.parametrize("preset", [PRESETS[DEFAULT_PRESET], PAPER_PRESETS["ssd300"]])
def test_no_refusal_is_in_the_validators_own_words(preset):
    for name in fields_of(ModelSpec) | fields_of(Recipe):
        with pytest.raises(SettingError, match=r"^[^`$]*$"):
            with_changes(preset, {name: [[-1]]})
