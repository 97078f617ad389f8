"""What the user asks of a run, and the preset that this stands for."""

from dataclasses import dataclass, field
from typing import Any

from frcnn.config.changes import Changes, is_set, plain_changes, with_changes
from frcnn.config.presets import DEFAULT_PRESET, PRESETS, Preset, preset_named, recipe_for
from frcnn.config.spec import BackboneSpec
from frcnn.model.backbones.choosing import preset_around
from frcnn.training.data.transformed_views import UserTransform
from frcnn.utils.console import log
from frcnn.utils.errors import SettingError
from frcnn.weights.model_file import read_header
from frcnn.weights.sources import BUILT_IN, BUILT_IN_FAST, model_path

FREE_SETTINGS = ("workers", "checkpoint_seconds")
"""These change no result, so a resumed run may have others."""
_NOT_STORED = ("transform", "implied", "checks_changes")
_PRETRAINED = {DEFAULT_PRESET: BUILT_IN, "fast": BUILT_IN_FAST}


@dataclass(frozen=True)
class TrainOptions:
    """The arguments of `frcnn.train` that a resumed run must repeat."""

    preset: str | None = None
    """Without one, the design is that of `weights`, the one that suits `backbone`, or the default."""
    changes: Changes = field(default_factory=dict)
    train_split: str | None = None
    val_split: str | None = None
    seed: int = 0
    weights: str | None = None
    keep_classes: bool | None = None
    backbone: str | None = None
    teacher: str | None = None
    unlabelled: str | None = None
    words: tuple[str, ...] | None = None
    """The classes that a zero-shot teacher looks for in the dataset's own unlabelled images."""
    epochs: int | None = None
    minutes: float | None = None
    transform: UserTransform | None = None
    implied: Changes = field(default_factory=dict)
    """Changes that the caller makes before the user's. Nobody typed them, so nobody has to repeat them."""
    checks_changes: bool = True
    """Whether the changes are meant for this run alone, so that one without effect is a mistake."""

    def __post_init__(self) -> None:
        if not 0 <= self.seed < 2**63:
            raise SettingError(f"the seed must be 0 or more and below 2**63, not {self.seed}")
        if self.unlabelled and not self.teacher:
            raise SettingError("unlabelled images need a model that labels them; give one with --teacher")

    @property
    def is_default(self) -> bool:
        """Whether the user has left the design to the run."""
        return not (self.preset or self.weights or self.backbone)

    @property
    def changes_backbone(self) -> bool:
        return bool(self.backbone) or any(name.partition(".")[0] == "backbone" for name in self.changes)

    def first_model(self, backbone: BackboneSpec) -> str | None:
        """The trained model that a run starts from. Two presets have one, while they keep its backbone."""
        preset = self.preset or DEFAULT_PRESET
        if self.weights or self.changes_backbone or preset not in _PRETRAINED:
            return self.weights
        own = PRESETS[preset].model.backbone
        fits = (backbone.architecture, backbone.layers) == (own.architecture, own.layers)
        return _PRETRAINED[preset] if fits else None

    def sets(self, name: str) -> bool:
        return is_set(name, {**self.implied, **self.changes})

    def stored(self) -> dict[str, Any]:
        """As `settings.json` has them."""
        stored = {name: value for name, value in vars(self).items() if name not in _NOT_STORED}
        preset = DEFAULT_PRESET if self.is_default else self.preset
        return stored | {"preset": preset, "changes": plain_changes(self.changes)}

    def asked_preset(self) -> Preset:
        """The preset with the user's changes, before anything is fitted to the data."""
        if self.backbone:
            preset = preset_around(self.backbone, self.preset)
            if not (preset.model.backbone.weights or self.weights or self.sets("backbone.weights")):
                log.warning(
                    "timm has no weights of %s, so it learns from random ones, which takes far longer",
                    self.backbone,
                )
        elif self.weights and not self.preset:
            spec = read_header(model_path(self.weights)).spec
            # These belong to that model's data or run, and not to its design.
            spec = with_changes(spec, {"input.tile": 0, "input.antialias": True, **spec.head.not_inherited})
            preset = Preset(spec, recipe_for(spec))
        else:
            preset = preset_named(self.preset or DEFAULT_PRESET)
        return with_changes(with_changes(preset, self.implied), self.changes)
