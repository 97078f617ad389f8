"""Classification networks, cut off after the last layer that is read.

timm and torchvision take seconds to import, so the model layer imports them only where it needs them.
"""

from msgspec.structs import replace

from frcnn.config.spec import BackboneSpec
from frcnn.model.backbones.base import Backbone
from frcnn.model.backbones.chain import CHAINS, ChainBackbone
from frcnn.model.backbones.dinov2 import WIDTHS_AND_DEPTHS, Dinov2Backbone
from frcnn.model.backbones.mobilenet import MobileNetBackbone

Colour = tuple[float, float, float]

_WITHOUT_TIMM = dict.fromkeys(CHAINS, ChainBackbone) | dict.fromkeys(WIDTHS_AND_DEPTHS, Dinov2Backbone)
_OWN = _WITHOUT_TIMM | {"mobilenetv3_large_100": MobileNetBackbone}  # whose weights timm still describes


def _in_bytes(fractions: tuple[float, ...]) -> Colour:
    red, green, blue = (round(255 * fraction, 6) for fraction in fractions)
    return red, green, blue


IMAGENET_MEAN = _in_bytes((0.485, 0.456, 0.406))
IMAGENET_STD = _in_bytes((0.229, 0.224, 0.225))


def build_backbone(spec: BackboneSpec) -> Backbone:
    """The network that a specification names, with random weights."""
    spec = replace(with_pixel_statistics(spec), layers=tuple(sorted(set(spec.layers))))
    if spec.architecture in _OWN:
        return _OWN[spec.architecture](spec)
    from frcnn.model.backbones.timm_models import timm_backbone

    return timm_backbone(spec)


def with_pixel_statistics(spec: BackboneSpec) -> BackboneSpec:
    """Fill in the mean and the deviation that the weights were trained with, where they are not given."""
    mean = IMAGENET_MEAN
    std = IMAGENET_STD
    if spec.architecture not in _WITHOUT_TIMM and not (spec.pixel_mean and spec.pixel_std):
        from frcnn.model.backbones.timm_models import config_of_weights

        config = config_of_weights(spec)
        mean = _in_bytes(config.mean)
        std = _in_bytes(config.std)
    return replace(spec, pixel_mean=spec.pixel_mean or mean, pixel_std=spec.pixel_std or std)
