"""The picture that the page shows. A browser would decode some uploads differently, and others not at all."""

from base64 import b64encode
from io import BytesIO

from PIL import Image

from frcnn.data.images import resized_pixels
from frcnn.structures.boxes import Size
from frcnn.structures.shapes import Shape
from frcnn.structures.tracing import contours
from frcnn.structures.transform import Transform

_LONG_SIDE = 2000
_TRACED_SIDE = 1000
_RING_UNITS = 10_000


def picture_url(image: Image.Image) -> str:
    """A JPEG in a data URL. It holds only pixels, so no orientation or profile can change how they show."""
    scale = min(_LONG_SIDE / max(image.size), 1)
    size = Size(*(max(round(side * scale), 1) for side in image.size))
    Image.fromarray(resized_pixels(image, size)).save(content := BytesIO(), "JPEG", quality=90)
    return "data:image/jpeg;base64," + b64encode(content.getvalue()).decode()


def rings_of(shape: Shape, size: Size) -> list[list[int]]:
    """A mask's contours, as finely as a screen shows them."""
    scale = min(_TRACED_SIDE / max(size), 1)
    shown = Size(*(max(round(side * scale), 1) for side in size))
    parts = contours(shape.transformed(Transform.resize(size, shown)).patch(shown))
    return [
        (ring / shown * _RING_UNITS).round().astype(int).ravel().tolist() for rings in parts for ring in rings
    ]
