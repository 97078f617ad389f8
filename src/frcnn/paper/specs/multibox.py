"""The settings of MultiBox, a source of proposals."""

from typing import Annotated

from msgspec import Meta

from frcnn.config.settings import Channels, NonNegative, Settings


class MultiBoxSpec(Settings, frozen=True):
    """The layers of the proposal method `multibox`, which sees the whole image at once."""

    priors: Annotated[int, Meta(ge=1, le=10_000)] = 800
    """The number of prior boxes, which k-means places among the training boxes."""
    channels: Channels = 288
    """The channels to which the feature map is reduced, on a grid of 7 by 7."""
    width: Channels = 1536
    """The width of the hidden fully connected layer."""
    box_weight: NonNegative = 0.3
    """The weight of the corners' squared error, which its paper calls alpha."""
