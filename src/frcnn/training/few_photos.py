"""What a run does differently when it has only a few photos to learn from."""

from frcnn.config.changes import is_set, with_changes
from frcnn.config.presets import Preset
from frcnn.config.recipe import Recipe
from frcnn.training.design import Request
from frcnn.training.schedule import Budget
from frcnn.utils.console import note

_FEW_IMAGES = 30
_HANDFUL = 10  # with twice as many, stronger views gain nothing
_VIEWS_IN_ALL = 128
_ZOOM = 3


def suggest_trained_head(request: Request, image_count: int) -> None:
    """The built-in model is slower, and gains only on photos like its own, so the choice is the user's."""
    if request.scales_up and image_count <= _FEW_IMAGES:
        note("If these few photos show everyday scenes, --weights builtin may learn more from them.")


def with_stronger_views(preset: Preset, request: Request, image_count: int, budget: Budget) -> Recipe:
    """A handful of photos shows each class at too few sizes, and leaves time to cache others."""
    recipe = preset.recipe
    starts_afresh_on_features = recipe.fits_data and not (recipe.trained_stages or request.weights)
    if image_count > _HANDFUL or preset.model.input.tile or not (starts_afresh_on_features and budget.timed):
        return recipe
    if is_set("augmentation.zoom", request.changes) or is_set("cache.views", request.changes):
        return recipe
    views = _VIEWS_IN_ALL // image_count
    note(f"So few photos get up to {views} views each, which are zoomed by up to {_ZOOM} times.")
    return with_changes(preset, {"cache.views": views, "augmentation.zoom": _ZOOM}).recipe
