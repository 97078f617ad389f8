"""An iPhone's photos."""

import io
import sys

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image

import frcnn
from frcnn.data.images import decode_image, inspect_image, read_image
from frcnn.utils.errors import ImageError, TooLargeError

RED_ON_THE_LEFT = Image.new("RGB", (96, 64), "blue")
RED_ON_THE_LEFT.paste("red", (0, 0, 48, 64))


def heic(orientation=1):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    pillow_heif.from_pillow(RED_ON_THE_LEFT).save(file := io.BytesIO(), exif=exif.tobytes())
    return file.getvalue()


@pytest.mark.parametrize(
    ("orientation", "size", "red"), [(1, (96, 64), (8, 56)), (6, (64, 96), (56, 8)), (8, (64, 96), (8, 88))]
)
def test_a_photo_is_read_upright_whatever_its_name(orientation, size, red, tmp_path):
    content = heic(orientation)
    (path := tmp_path / "renamed.jpg").write_bytes(content)
    assert inspect_image(path) == (size, orientation)
    for image in (read_image(path), read_image(content), decode_image(content, "an upload", 96 * 64)):
        assert image.size == size
        assert image.getpixel(red) == pytest.approx((255, 0, 0), abs=8)


def test_a_dataset_of_heic_photos(tmp_path):
    (tmp_path / "IMG_1.HEIC").write_bytes(heic(6))
    (tmp_path / "IMG_1.txt").write_text("0 0.5 0.25 1 0.5\n")
    (tmp_path / "classes.txt").write_text("red\n")
    (image,) = frcnn.read_dataset(tmp_path)
    assert image.boxes.tolist() == [[0, 0, 64, 48]]
    assert np.mean(image.crops()[0], axis=(0, 1)) == pytest.approx((255, 0, 0), abs=8)


def test_a_damaged_or_vast_photo_is_refused():
    content = heic()
    for length in range(12, content.index(b"mdat") + 100, 40):  # the pixels follow that mark
        with pytest.raises(ImageError, match="cannot be read"):
            read_image(content[:length])
    with pytest.raises(TooLargeError):
        decode_image(content, "an upload", 96 * 64 - 1)


def test_without_the_extra_the_message_names_it(monkeypatch):
    content = heic()
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ImageError, match=r"is a HEIC image.*extra `all`"):
        read_image(content)
