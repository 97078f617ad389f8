"""The pixels that another library's model takes, which its checkpoint does not record."""

from collections.abc import Sequence
from typing import NamedTuple

from frcnn.utils.errors import SettingError


class PixelFormat(NamedTuple):
    """As that library's configuration writes them: in its units, and in the order of its channels."""

    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    channel_order: str | None = None

    def filled_from(self, usual: "PixelFormat") -> "PixelFormat":
        order = (self.channel_order or usual.channel_order or "").upper()
        if order not in ("RGB", "BGR"):
            raise SettingError(f"the channel order must be RGB or BGR, not {self.channel_order!r}")
        if order != usual.channel_order and (self.mean is None or self.std is None):
            raise SettingError(
                f"with the channel order {order}, give --pixel-mean and --pixel-std too, in that order"
            )
        mean = usual.mean if self.mean is None else self.mean
        std = usual.std if self.std is None else self.std
        return PixelFormat(mean, std, order)

    def as_changes(self, scale: float) -> dict[str, object]:
        """The backbone's settings, which are in red, green and blue from 0 to 255."""
        changes: dict[str, object] = {}
        for name, values in (("mean", self.mean), ("std", self.std)):
            if values is None or len(values) != 3:
                raise SettingError(f"the pixel {name} must be three numbers, one for each channel")
            in_rgb = values[::-1] if self.channel_order == "BGR" else values
            changes[f"backbone.pixel_{name}"] = [scale * float(value) for value in in_rgb]
        return changes

    def __str__(self) -> str:
        mean, std = (", ".join(f"{value:g}" for value in values or ()) for values in (self.mean, self.std))
        return f"{self.channel_order} pixels with the mean {mean} and the deviation {std}"
