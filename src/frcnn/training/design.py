"""From what the user asked for to the network that a run trains."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from msgspec.structs import replace

from frcnn.config.changes import Changes, is_set, with_changes
from frcnn.config.presets import DEFAULT_PRESET, MASKS, Preset, preset_named, recipe_for
from frcnn.config.recipe import Recipe
from frcnn.config.settings import Settings
from frcnn.config.spec import InputSpec, ModelSpec
from frcnn.config.two_stage_spec import TwoStageSpec
from frcnn.data.class_names import mirrored_pair
from frcnn.data.dataset import Dataset
from frcnn.data.fitting import fit_to_objects, wanted_input
from frcnn.data.images import pixel_range_of
from frcnn.data.outlines import are_mostly_outlined
from frcnn.model.backbones.choosing import preset_around
from frcnn.model.network import Network
from frcnn.model.runtime import Runtime
from frcnn.paper.specs.single_shot import SsdSpec
from frcnn.paper.training.multibox import fit_priors
from frcnn.training.data.warming import VALIDATION_FRACTION
from frcnn.training.pacing import affordable_input, affordable_views
from frcnn.training.scaling import with_strongest_backbone
from frcnn.training.schedule import Budget
from frcnn.utils.console import log, note
from frcnn.utils.errors import SettingError
from frcnn.weights.model_file import has_mask_head, load_model, read_header
from frcnn.weights.pretrained import load_pretrained, pretrained_file, suited_to_file
from frcnn.weights.sources import BUILT_IN_FAST, model_path
from frcnn.weights.transfer import start_from

# What belongs to another model's data or run, and not to its design.
_NOT_INHERITED = {"input.tile": 0, "input.antialias": True}
_NOT_INHERITED_BY_TWO_STAGES = {"head.box_head.spare_logits": 0, "head.ablation.unshared": "nothing"}
_ALL_STAGES = 1000
_PASSES_WHEN_LEARNING = 10  # a backbone that learns runs in every epoch, and backwards too


@dataclass(frozen=True)
class Request:
    """What the user asked for, which a resumed run must repeat."""

    preset: str | None
    """Without one, the design is that of `weights`, or the one that suits `backbone`."""
    changes: Changes = field(default_factory=dict)
    train_split: str | None = None
    val_split: str | None = None
    seed: int = 0
    weights: str | None = None
    backbone: str | None = None
    implied: Changes = field(default_factory=dict)
    """Changes that the caller makes before the user's. Nobody typed them, so nobody has to repeat them."""
    scales_up: bool = False
    """Whether the user has left the choice of the backbone to the run."""
    chooses_masks: bool = False
    """Whether the labels decide if masks are learned, unless the changes do."""
    checks_changes: bool = False
    """Whether the changes are meant for this run alone, so that one without effect is a mistake."""
    teacher: str | None = None
    unlabelled: str | None = None

    @property
    def changes_backbone(self) -> bool:
        return bool(self.backbone) or any(name.partition(".")[0] == "backbone" for name in self.changes)

    @property
    def first_model(self) -> str | None:
        """The trained model that the run starts from. `fast` has one, unless its backbone is changed."""
        is_fast = self.preset == "fast" and not self.changes_backbone
        return self.weights or (BUILT_IN_FAST if is_fast else None)


def asked_preset(request: Request) -> Preset:
    if request.backbone:
        preset = preset_around(request.backbone, request.preset)
        if (
            not preset.model.backbone.weights
            and not request.weights
            and "backbone.weights" not in request.changes
        ):
            log.warning(
                "timm has no weights of %s, so it learns from random ones, which takes far longer",
                request.backbone,
            )
    elif request.weights and not request.preset:
        spec = read_header(model_path(request.weights)).spec
        if isinstance(spec.head, TwoStageSpec):
            spec = with_changes(spec, _NOT_INHERITED_BY_TWO_STAGES)
        if isinstance(spec.head, SsdSpec):
            spec = with_changes(spec, {"head.unused_logits": 0})
        preset = Preset(with_changes(spec, _NOT_INHERITED), recipe_for(spec))
    else:
        preset = preset_named(request.preset or DEFAULT_PRESET)
    preset = with_changes(with_changes(preset, request.implied), request.changes)
    is_pretrained = preset.model.backbone.weights or request.first_model
    if not is_pretrained and not is_set("trained_stages", {**request.implied, **request.changes}):
        preset = with_changes(preset, {"trained_stages": _ALL_STAGES})  # frozen, they would stay random
    head = preset.model.head
    scheme = preset.recipe.scheme
    if request.teacher and (scheme != "joint" or preset.model.outside_proposals):
        raise SettingError("a student learns all at once, with the scheme joint and its own proposals")
    if not isinstance(head, TwoStageSpec):
        if scheme not in ("joint", "masks"):
            raise SettingError(f"the scheme {scheme} is for two stages; add --set scheme=joint")
    elif head.proposals.method == "multibox" and scheme not in ("joint", "masks"):
        raise SettingError(f"the scheme {scheme} is for an RPN; add --set scheme=joint")
    elif head.ablation.unshared != "nothing":
        raise SettingError("head.ablation.unshared follows from the scheme; use --set scheme=unshared")
    return preset


def with_mask_choice(preset: Preset, request: Request, dataset: Dataset) -> Preset:
    """The preset with or without its mask head, as suits the labels."""
    if preset.recipe.scheme == "masks":
        if not request.weights:
            raise SettingError("the scheme masks adds masks to a trained detector; give one with --weights")
        return with_changes(preset, {MASKS: True})
    sets_whole_head = isinstance(request.changes.get("head"), Mapping | Settings)
    if not request.chooses_masks or sets_whole_head or request.changes.keys() & {MASKS, "head.mask_head"}:
        return preset
    learned = dataset.split(request.train_split) if request.train_split else dataset
    wanted = are_mostly_outlined(learned.with_samples(s for s in learned.samples if s.splits != {"test"}))
    if wanted:
        note("Most objects have outlines, so masks are learned too. For boxes alone, give --no-masks.")
    elif preset.model.head.mask_head.enabled:
        note("Too few objects have outlines, so the mask head is left out. To keep it, give --masks.")
    return with_changes(preset, {MASKS: wanted})


def with_mirror_choice(preset: Preset, changes: Changes, classes: Sequence[str]) -> Preset:
    """A mirrored left door is a right door with the wrong label."""
    if not (preset.recipe.fits_data and preset.recipe.augmentation.mirror):
        return preset
    if is_set("augmentation.mirror", changes) or not (pair := mirrored_pair(classes)):
        return preset
    note(
        f"Images are not mirrored, since that would turn {pair[0]} into {pair[1]}. "
        "To mirror them all the same, --set augmentation.mirror=true."
    )
    return with_changes(preset, {"augmentation.mirror": False, "augmentation.mirror_features": False})


def fitted_spec(
    preset: Preset, changes: Changes, train: Dataset, budget: Budget, runtime: Runtime
) -> ModelSpec:
    """The preset's specification fitted to the data, but for the fields that the user has set."""
    if not is_set("input.pixel_range", changes) and preset.recipe.scheme != "masks":
        preset = _with_pixel_range(preset, train)
    spec = preset.model
    if preset.recipe.fits_data and preset.recipe.scheme != "masks":
        sized = replace(spec, input=_fitted_input(preset, changes, train, budget, runtime))
        spec = _with_fitted_head(replace(preset, model=sized), changes, train).model
    if preset.recipe.scheme == "full-joint" and spec.two_stage.pooler.kind == "max":
        note("Full joint training pools with RoIAlign, since a maximum has no gradient for its box.")
        spec = with_changes(spec, {"head.pooler.kind": "align"})
    return spec


def _with_pixel_range(preset: Preset, train: Dataset) -> Preset:
    if not (pixel_range := pixel_range_of([sample.path for sample in train.samples])):
        return preset
    black, white = pixel_range
    note(f"The images have more than 8 bits. In all of them, {black:g} is black and {white:g} is white.")
    return with_changes(preset, {"input.pixel_range": pixel_range})


def _with_fitted_head(preset: Preset, changes: Changes, train: Dataset) -> Preset:
    # A head that is named by its type comes with its defaults, which would undo the fitting.
    fields = {name: value for name, value in changes.items() if name != "head" or not isinstance(value, str)}
    return with_changes(replace(preset, model=fit_to_objects(preset.model, train)), fields)


def _fitted_input(
    preset: Preset, changes: Changes, train: Dataset, budget: Budget, runtime: Runtime
) -> InputSpec:
    spec = preset.model
    recipe = preset.recipe
    if is_set("input.long_side", changes):
        return spec.input
    may_tile = "input.tile" not in changes
    wanted = wanted_input(spec.input, train, may_tile=may_tile, by_class=recipe.fits_rare_classes)
    if spec.backbone.fixed_size:
        return replace(spec.input, tile=wanted.tile)
    if not budget.timed or wanted.tile:
        return wanted
    seconds = _backbone_seconds(recipe, budget, runtime)
    return affordable_input(wanted, Network(spec, train.classes).to(runtime.device), runtime, train, seconds)


def _backbone_seconds(recipe: Recipe, budget: Budget, runtime: Runtime) -> float:
    """The time that all processes together have for the backbone's first pass over the training images."""
    seconds = max(budget.seconds_left(), 0) * recipe.cache.time_fraction * (1 - VALIDATION_FRACTION)
    return seconds * runtime.group.size / (_PASSES_WHEN_LEARNING if recipe.trained_stages else 1)


def scaled_up(preset: Preset, request: Request, train: Dataset, budget: Budget, runtime: Runtime) -> Preset:
    """A fitted preset, with a stronger backbone if there is time to spare for one."""
    spec = preset.model
    recipe = preset.recipe
    is_free = request.scales_up and recipe.fits_data and not request.changes_backbone
    if not (is_free and budget.timed) or recipe.trained_stages or spec.input.tile:
        return preset

    def views_of(design: ModelSpec) -> float:
        network = Network(design, train.classes).to(runtime.device)
        seconds = _backbone_seconds(recipe, budget, runtime)
        return affordable_views(design.input, network, runtime, train, seconds)

    scaled = with_strongest_backbone(preset, request.changes, len(train), views_of)
    return scaled if scaled.model.input == spec.input else _with_fitted_head(scaled, request.changes, train)


def first_network(spec: ModelSpec, train: Dataset, request: Request) -> Network:
    """The network before training: from another model, or else with its backbone's pretrained weights."""
    path = model_path(request.first_model) if request.first_model else None
    source = load_model(path, {MASKS: has_mask_head(path)}) if path else None
    pretrained = pretrained_file(spec.backbone) if spec.backbone.weights and not source else None
    backbone = suited_to_file(spec.backbone, pretrained) if pretrained else spec.backbone
    if source:
        known = source.spec.backbone
        mean = backbone.pixel_mean or known.pixel_mean
        std = backbone.pixel_std or known.pixel_std
        backbone = replace(backbone, pixel_mean=mean, pixel_std=std)
    torch.default_generator.manual_seed(request.seed)
    network = Network(replace(spec, backbone=backbone), train.classes)
    fit_priors(network, train, request.seed)
    if source:
        start_from(network, source, str(request.first_model))
    elif pretrained:
        load_pretrained(network, pretrained)
    return network


def announcement(spec: ModelSpec, trained_stages: int, request: Request, runtime: Runtime) -> str:
    """Names the backbone that really runs, which a setting may have made another than the preset's."""
    backbone = spec.backbone
    size = spec.input
    origin = request.first_model or backbone.weights or "random weights"
    state = "fine-tuned" if trained_stages else "frozen"
    side = min(size.short_side or size.long_side, size.long_side)
    only = " (the only size that it takes)" if backbone.fixed_size else ""
    tiles = f", in tiles of {size.tile}," if size.tile else ""
    return (
        f"Training on the backbone {backbone.architecture} ({state}, from {origin}) "
        f"at {side} pixels{only}{tiles} on {runtime}."
    )
