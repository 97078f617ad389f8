"""Images of more than 8 bits, with further bands or with several pages."""

import subprocess
import sys

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import frcnn
from frcnn.data.depth import range_of
from frcnn.data.images import inspect_image, page_count, pixel_range_of, read_image, read_pages, thumbnail
from frcnn.weights.model_file import read_header
from shapes import SMALL_MODEL

COLOURS = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)
COLOURS[:3, :3], COLOURS[-3:, -3:] = 255, 1
INFRARED = np.random.default_rng(1).integers(20, 200, (12, 16, 1), np.uint8)


def scene(background, warm, dtype=np.uint16):
    values = np.full((40, 60), background, dtype)
    values[10:20, 10:20] = warm
    return values


def levels(image):
    """The grey of the background of a `scene`, and that of its object."""
    return image.getpixel((40, 30))[0], image.getpixel((15, 15))[0]


@pytest.mark.parametrize(
    "values",
    [
        scene(7500, 7700),
        scene(-30.5, -5, np.float32),
        scene(-1000, 400, np.int16),
        scene(293.1, 309.6, np.float64),
    ],
    ids=["thermal", "frost", "tomography", "kelvin"],
)
def test_a_narrow_or_negative_range_is_spread_from_black_to_white(values, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", values)
    assert levels(read_image(tmp_path / "a.tif")) == (0, 255)


@pytest.mark.parametrize("gap", [-9999, -3.4e38, np.nan, 0])
def test_a_maps_gaps_do_not_set_its_range(gap):
    values = scene(1200, 1300, np.float32)
    values[:, 50:] = gap
    assert range_of([values[..., None]]) == (1200, 1300)


def test_a_small_saturated_area_does_not_set_the_range():
    values = scene(29_000, 30_000)
    values[30:36, 40:46] = 65535
    assert range_of([values[..., None]]) == (29_000, 30_000)


def test_images_share_one_range_which_a_stray_one_does_not_set(tmp_path):
    for number, warm in enumerate([7700] * 20 + [7600] * 19 + [30_000]):
        Image.fromarray(scene(7500, warm)).save(tmp_path / f"{number:02}.png")
    assert pixel_range_of(sorted(tmp_path.iterdir())) == (7500, 7700)
    assert levels(read_image(tmp_path / "25.png", pixel_range=(7500, 7700))) == (0, 128)


def test_an_image_outside_the_range_is_named(tmp_path, caplog):
    Image.fromarray(scene(7500, 7700)).save(tmp_path / "a.png")
    read_image(tmp_path / "a.png", pixel_range=(7400, 7600))
    assert not caplog.text
    read_image(tmp_path / "a.png", pixel_range=(0, 4095))
    assert "a.png lies outside the values that the model learned from, 0 to 4095" in caplog.text


@given(
    white=st.sampled_from([255, 1023, 4095, 65535, 1.0]),
    further=st.integers(0, 3),
    planar=st.booleans(),
    photometric=st.sampled_from(["rgb", "minisblack"]),
    compression=st.sampled_from([None, "lzw"]),
)
def test_any_layout_of_bands_gives_the_first_three(
    white, further, planar, photometric, compression, tmp_path_factory
):
    path = tmp_path_factory.getbasetemp() / "bands.tif"
    values = np.dstack([COLOURS, *[INFRARED] * further]) / 255 * white
    values = values.astype(np.float32) if white == 1 else values.round().astype(np.min_scalar_type(white))
    tifffile.imwrite(
        path,
        values.transpose(2, 0, 1) if planar else values,
        photometric=photometric,
        planarconfig="separate" if planar else "contig",
        compression=compression,
    )
    assert inspect_image(path) == ((16, 12), 1)
    assert (np.asarray(read_image(path)) == COLOURS).all()


def test_a_png_of_twelve_bit_colour_keeps_its_colours(tmp_path):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode((COLOURS / 255 * 4095).round().astype(np.uint16)))
    assert (np.asarray(read_image(tmp_path / "a.png")) == COLOURS).all()


@pytest.mark.parametrize("values", [COLOURS.astype(np.uint16) * 257, COLOURS[..., 0].astype(np.uint16) * 257])
def test_a_deep_image_is_turned_upright_once(values, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", values, extratags=[(274, "H", 1, 6)])
    image = read_image(tmp_path / "a.tif")
    assert image.size == inspect_image(tmp_path / "a.tif")[0]
    assert (np.asarray(image)[..., 0] == np.rot90(COLOURS[..., 0], -1)).all()


@pytest.mark.parametrize("name", ["a.tif", "a.png"])
def test_infrared_is_left_out_and_true_transparency_is_white(name, tmp_path, caplog):
    Image.fromarray(np.dstack([COLOURS, INFRARED])).save(tmp_path / name)
    assert (np.asarray(read_image(tmp_path / name)) == COLOURS).all()
    assert "such as infrared" in caplog.text
    cut_out = np.full((12, 16), 255, np.uint8)
    cut_out[:, :8], cut_out[:, 8] = 0, 128
    Image.fromarray(np.dstack([COLOURS, cut_out])).save(tmp_path / name)
    pixels = np.asarray(read_image(tmp_path / name))
    assert (pixels[:, :8] == 255).all() and (pixels[:, 9:] == COLOURS[:, 9:]).all()


def test_a_tiffs_pages_share_a_range_and_are_never_taken_for_one_picture(tmp_path):
    path = tmp_path / "stack.tif"
    tifffile.imwrite(path, [scene(7500, 7700), scene(7500, 7600)], photometric="minisblack")
    assert list(map(levels, read_pages(path, None))) == [(0, 255), (0, 128)]
    with pytest.raises(frcnn.FrcnnError, match=r"stack\.tif has 2 pages"):
        read_image(path)
    with pytest.raises(frcnn.FrcnnError, match=r"stack\.tif has 2 pages"):
        thumbnail(path)


def test_a_tiffs_previews_are_no_pages(tmp_path, caplog):
    with tifffile.TiffWriter(path := tmp_path / "map.tif") as file:
        file.write(COLOURS[::4, ::4], subfiletype=1)
        file.write(COLOURS)
        file.write(COLOURS[::2, ::2], subfiletype=1)
    assert (np.asarray(read_image(path)) == COLOURS).all()
    assert (page_count(path), inspect_image(path)[0], caplog.text) == (1, (16, 12), "")


@pytest.mark.filterwarnings("ignore::UserWarning")  # Pillow's, of the damage
@given(
    st.lists(st.tuples(st.integers(4, 250), st.integers(0, 255)), min_size=1, max_size=4), st.integers(3, 5)
)
def test_a_damaged_tiff_is_read_or_refused_by_name(tmp_path_factory, damage, bands):
    path = tmp_path_factory.getbasetemp() / "damaged.tif"
    tifffile.imwrite(path, np.ones((4, 4, bands), np.uint16), photometric="rgb", planarconfig="contig")
    content = bytearray(path.read_bytes())
    for place, value in damage:
        content[place] = value
    path.write_bytes(content)
    try:
        assert read_image(path).mode == "RGB"
    except frcnn.FrcnnError as error:
        assert "damaged.tif" in str(error)


@pytest.mark.slow
def test_a_vast_image_is_read_and_pillows_own_limit_stays(tmp_path):
    program = """
import sys, warnings
from PIL import Image
warnings.simplefilter("error")
limit = Image.MAX_IMAGE_PIXELS
from frcnn.data.images import read_raw_pixels, thumbnail
from pathlib import Path
for name, options in (("a.png", {}), ("a.tif", {"compression": "packbits"})):
    Image.new("1", (13_500, 13_500)).save(path := Path(sys.argv[1], name), **options)
    assert read_raw_pixels(path)[0].shape == (13_500, 13_500)
assert Image.MAX_IMAGE_PIXELS == limit
"""
    assert subprocess.run([sys.executable, "-c", program, tmp_path]).returncode == 0


def test_a_lower_limit_of_the_programs_is_kept(tmp_path, monkeypatch):
    Image.new("L", (30, 30)).save(tmp_path / "a.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 400)
    with pytest.raises(frcnn.FrcnnError, match="limit of 800 pixels"):
        read_image(tmp_path / "a.png")


def test_training_stores_one_range_by_which_detection_scales(tmp_path):
    data = tmp_path / "data"
    data.mkdir()
    (data / "classes.txt").write_text("warm\n")
    for number, warm in enumerate([7700, 7700, 7600]):
        Image.fromarray(scene(7500, warm)).save(data / f"{number}.png")
        (data / f"{number}.txt").write_text("0 0.25 0.375 0.1667 0.25\n")
    detector = frcnn.train(data, tmp_path / "run", preset="resnet18-fpn", epochs=1, settings=SMALL_MODEL)
    assert read_header(tmp_path / "run").spec.input.pixel_range == (7500, 7700)
    half_bright = Image.fromarray(scene(0, 128, np.uint8))
    assert (
        detector.detect(data / "2.png", 0).scores.tolist() == detector.detect(half_bright, 0).scores.tolist()
    )
