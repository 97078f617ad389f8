"""Writing pictures and plots, signed so that a later command may replace them."""

from base64 import b64encode
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image, PngImagePlugin

from frcnn.data.image_files import save_image
from frcnn.utils.files import replacing
from frcnn.utils.outputs import SIGNATURE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PICTURE_SUFFIXES = (".jpg", ".jpeg", ".png")
PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def save_picture(picture: Image.Image, path: Path) -> None:
    png_text = PngImagePlugin.PngInfo()
    png_text.add_text("Comment", SIGNATURE)
    save_image(picture, path, quality=92, comment=SIGNATURE, pnginfo=png_text)


def base64_jpeg(picture: Image.Image, **options: int) -> str:
    """For a page that holds its own pictures."""
    picture.save(content := BytesIO(), "JPEG", quality=85, **options)
    return b64encode(content.getvalue()).decode()


def save_plot(figure: "Figure", path: Path, dpi: int = 110) -> None:
    with replacing(path) as draft:
        figure.savefig(draft, dpi=dpi, metadata={"Creator": SIGNATURE})
