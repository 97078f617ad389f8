"""What goes into the network."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic

import torch
from torch import Tensor

from frcnn.model.boxes import limits_of
from frcnn.structures.boxes import Size
from frcnn.structures.instances import Array, Instances, OtherArray

_FROM_SIZES = torch.empty(0)


@dataclass(frozen=True)
class Target(Generic[Array]):
    """One image's ground truth."""

    objects: Instances[Array]
    ignored: Array
    """[I, 4] regions that are neither objects nor background."""
    unverified: Array | None = None
    """[K], true for the classes that nobody looked for in this image."""

    def converted(self, convert: Callable[[Array], OtherArray]) -> "Target[OtherArray]":
        unverified = None if self.unverified is None else convert(self.unverified)
        return Target(self.objects.converted(convert), convert(self.ignored), unverified)


@dataclass(frozen=True)
class Batch:
    """Some images, as pixels, as a frozen backbone's features, or both, padded on the right and below."""

    sizes: Sequence[Size]
    """Each image's size without the padding."""
    pixels: Tensor | None = None
    """[N, H, W, 3] RGB from 0 to 255."""
    features: Sequence[Tensor] | None = None
    """The backbone's [N, C, H, W] maps, if they are known already."""
    proposals: Sequence[Tensor] = ()
    """Each image's [R, 4] proposals, best first, for a head that takes them from outside."""
    targets: Sequence[Target[Tensor]] = ()
    limits: Tensor = _FROM_SIZES
    """The sizes again, as [N, 4] widths and heights to clip boxes with. The network reads only these."""

    def __post_init__(self) -> None:
        if self.limits is _FROM_SIZES:
            inputs = [self.pixels] if self.pixels is not None else self.features or [_FROM_SIZES]
            object.__setattr__(
                self, "limits", torch.stack([limits_of(size, inputs[0].device) for size in self.sizes])
            )

    @classmethod
    def of_pixels(cls, pixels: Tensor, proposals: Sequence[Tensor] = ()) -> "Batch":
        """Images that all fill the tensor."""
        count, height, width, _ = pixels.shape
        return cls([Size(width, height)] * count, pixels, proposals=proposals)

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, which: slice) -> "Batch":
        return Batch(
            self.sizes[which],
            None if self.pixels is None else self.pixels[which],
            None if self.features is None else [level[which] for level in self.features],
            self.proposals[which],
            self.targets[which],
            self.limits[which],
        )
