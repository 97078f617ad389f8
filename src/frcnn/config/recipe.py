"""How a detector is trained."""

from typing import Annotated, Literal

from msgspec import Meta

from frcnn.config.settings import Fraction, FractionBelowOne, NonNegative, Positive, Settings


class Augmentation(Settings, frozen=True):
    """The random changes that make the views of a training image."""

    mirror: bool = True
    """Whether every second view is flipped horizontally. Turn it off where left and right differ."""
    top_down: bool = False
    """Whether the images have no up and down, like those from a satellite or a microscope. Views are then
    also turned by quarters, which with `mirror` includes the vertical flip."""
    zoom: Annotated[float, Meta(ge=1, le=8)] = 1.35
    """The largest factor by which a view is shrunk, or enlarged and cropped. 1 turns scale jitter off."""
    colour: Fraction = 0.2
    """The largest relative change of brightness, contrast and saturation."""
    mirror_features: bool = False
    """Whether cached features are also used flipped, as a free approximation of a flipped image."""
    feature_dropout: FractionBelowOne = 0
    """The fraction of the backbone's channels that each image loses in a step."""
    scales: Annotated[tuple[Annotated[float, Meta(ge=0.1, le=1)], ...], Meta(max_length=16)] = ()
    """Multi-scale training. The augmented views take these fractions of the input size in turn, so that the
    model stays accurate at a smaller `--size`."""
    enlarges: bool = True
    """Whether an image that is smaller than the input is enlarged to it. It takes less time as it is."""


class Caching(Settings, frozen=True):
    """The budgets for a frozen backbone's features. What does not fit is computed again when needed."""

    views: Annotated[int, Meta(ge=1, le=1000)] = 4
    """The most views of each image that are kept. The first is the image as it is."""
    memory_gb: NonNegative = 0.5
    """The memory that the features may take."""
    disk_gb: NonNegative = 20
    """The disk space that they may take. They never take more than half of what is free."""
    time_fraction: Annotated[float, Meta(gt=0, le=0.7)] = 0.5
    """The fraction of a timed run that may go to computing them."""
    folder: str = ""
    """Where to keep them for later runs. Without a folder they are deleted when the run finishes."""


class Distillation(Settings, frozen=True):
    """How `--teacher` labels the images of `--unlabelled`. With `--words` these are 0.5 and 0.15."""

    threshold: Fraction = 0.45
    """In an unlabelled image, a detection with this score counts as an object."""
    ignored_threshold: Fraction = 0.3
    """One that scores less, but at least this, is neither an object nor background."""
    frame_seconds: Positive = 1
    """The time between the frames that are taken from an unlabelled video."""


class Recipe(Settings, frozen=True):
    batch_size: Annotated[int, Meta(ge=1, le=4096)] = 4
    """The images in one step, in each process."""
    optimiser: Literal["muon", "adamw", "sgd"] = "muon"
    """`muon` trains the new hidden layers with Muon, and everything else with AdamW."""
    learning_rate: Positive = 3e-3
    """The peak learning rate of the neck and the head."""
    backbone_learning_rate: Positive = 2e-4
    """The peak learning rate of the backbone. SGD ignores this and uses `learning_rate` throughout."""
    weight_decay: NonNegative = 0.05
    """The weight decay."""
    warmup_fraction: FractionBelowOne = 0.03
    """The fraction of training over which the learning rate rises to its peak."""
    step_decay_at: Fraction = 0
    """The fraction of training after which the rate drops to a tenth. With 0 it decays linearly to zero."""
    max_grad_norm: NonNegative = 5
    """The norm that gradients are clipped to. 0 turns clipping off."""
    trained_stages: Annotated[int, Meta(ge=0)] = 0
    """How many of the backbone's last stages or blocks learn. With 0 it is frozen, and its output cached."""
    repeat_factor_threshold: Fraction = 0.25
    """Repeat-factor sampling repeats images of a class that is in a smaller fraction of them. 0 is off."""
    held_out_fraction: FractionBelowOne = 0.15
    """The chance that a group of images is set aside when the data has no validation split. By default none
    is if fewer than `min_validation_images` would be."""
    min_validation_images: Annotated[int, Meta(ge=0)] = 0
    """With fewer validation images than this, the last weights are kept and not those that score best."""
    patience: Annotated[int, Meta(ge=0)] = 0
    """A timed run ends early once AP has not risen for so many epochs and half its time. 0 turns that off."""
    missing_labels: Literal["auto", "background", "skip"] = "auto"
    """What becomes of an image that nobody has labelled. `auto` leaves it out, and `background` learns it
    as one without objects. `skip` also leaves out YOLO's backgrounds that have no label file."""
    fits_data: bool = True
    """Whether the input size, the anchors, the number of proposals, the augmentation and the default
    backbone's size are fitted to the data and the time."""
    fits_rare_classes: bool = False
    """Whether all classes count alike when the input size is fitted, so that a rare one of small objects
    gets a larger input too. Otherwise all objects count alike."""
    workers: Annotated[int, Meta(ge=0, le=256)] | None = None
    """The processes that load images. By default their number suits the cores and the device."""
    checkpoint_seconds: NonNegative = 45
    """The time between checkpoints, which is the most that a kill or a power cut can cost."""
    augmentation: Augmentation = Augmentation()
    cache: Caching = Caching()
    distillation: Distillation = Distillation()
