"""How a detector is trained."""

from typing import Annotated, Literal

from msgspec import Meta

from frcnn.core.spec import Amount, Count, Positive, Rate, Settings, Share, Whole


class Augmentation(Settings, frozen=True):
    mirror: bool = True
    zoom: Annotated[float, Meta(ge=1, le=8)] = 1.35
    """The most that a view is enlarged (and cropped) or shrunk."""
    colour: Share = 0.2
    """The most that brightness, contrast and saturation change."""
    mirror_features: bool = False
    """Whether cached features are also used mirrored, which is less true than a mirrored view, but free."""
    feature_dropout: Rate = 0
    """The share of the backbone's channels that each image loses in a step."""


class Caching(Settings, frozen=True):
    """Budgets for a frozen backbone's features. What does not fit is computed again when it is needed."""

    views: Count = 4
    """The most views kept of each image. The first is the image as it is."""
    memory_gb: Amount = 0.5
    disk_gb: Amount = 20
    time_share: Annotated[float, Meta(gt=0, le=0.7)] = 0.5
    """The part of a timed run that may go to computing them."""
    folder: str = ""
    """Where to keep them for later runs. Without it they are deleted when the run finishes."""


class Recipe(Settings, frozen=True):
    batch_size: Count = 4
    learning_rate: Positive = 3e-3
    backbone_learning_rate: Positive = 2e-4
    """SGD does not use this, and gives the backbone the `learning_rate` too."""
    weight_decay: Amount = 0.05
    warm_up: Rate = 0.03
    """The part of a stage over which the learning rate rises."""
    trained_stages: Whole = 0
    """How many of the backbone's last stages or blocks learn. With none, its features are cached."""
    rare_class_share: Share = 0.25
    """Images are repeated when they hold a class that is in less than this share of them. 0 turns it off."""
    held_out_share: Annotated[float, Meta(gt=0, lt=1)] = 0.15
    """The part of the images set aside when the data has no validation split."""
    augmentation: Augmentation = Augmentation()
    cache: Caching = Caching()
    scheme: Literal["joint", "full-joint", "alternating", "unshared"] = "joint"
    """`joint` is the approximate kind. `unshared` is `alternating`, stopped after its second step."""
    optimiser: Literal["muon", "adamw", "sgd"] = "muon"
    drop_at: Share = 0
    """The part of a stage after which the rate drops to a tenth. With 0 it falls straight to nothing."""
    most_gradient: Amount = 5
    """The norm that gradients are clipped to, or 0 for none."""
    fits_data: bool = True
    """Whether the input size, the anchors and the number of proposals are fitted to the data."""
