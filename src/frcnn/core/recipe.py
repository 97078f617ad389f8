"""How a detector is trained."""

from typing import Annotated

from msgspec import Meta

from frcnn.core.spec import Count, Positive, Settings, Share

Amount = Annotated[float, Meta(ge=0, le=1e9)]


class Augmentation(Settings, frozen=True):
    mirror: bool = True
    zoom: Annotated[float, Meta(ge=1, le=8)] = 1.35
    """The most that a view is enlarged (and cropped) or shrunk."""
    colour: Share = 0.2
    """The most that brightness, contrast and saturation change."""


class Caching(Settings, frozen=True):
    """Budgets for a frozen backbone's features. What does not fit is computed again when it is needed."""

    views: Count = 4
    """The most views kept of each image. The first is the image as it is."""
    memory_gb: Amount = 0.5
    disk_gb: Amount = 20
    time_share: Annotated[float, Meta(gt=0, le=0.7)] = 0.5
    """The part of a timed run that may go to computing them."""


class Recipe(Settings, frozen=True):
    batch_size: Count = 4
    learning_rate: Positive = 3e-3
    backbone_learning_rate: Positive = 2e-4
    weight_decay: Amount = 0.05
    warm_up: Annotated[float, Meta(gt=0, lt=1)] = 0.03
    """The part of the run over which the learning rate rises."""
    trained_stages: Annotated[int, Meta(ge=0)] = 0
    """How many of the backbone's last stages or blocks learn. With none, its features are cached."""
    rare_class_share: Share = 0.25
    """Images are repeated when they hold a class that is in less than this share of them. 0 turns it off."""
    held_out_share: Annotated[float, Meta(gt=0, lt=1)] = 0.15
    """The part of the images set aside when the data has no validation split."""
    augmentation: Augmentation = Augmentation()
    cache: Caching = Caching()
