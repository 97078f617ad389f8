"""Outlines in datasets: reading, checking and writing them."""

import base64
import io
import json
import zlib

import numpy as np
import pytest
from PIL import Image

import frcnn
from blobs import (
    HEIGHT,
    RING,
    TWO_PARTS,
    WIDTH,
    bbox_of,
    blob,
    decoded,
    encoded,
    mask_iou,
    rectangle,
    star,
    uncompressed,
)
from frcnn.data.outlines import are_mostly_outlined


def write_coco(folder, annotations, **extra):
    folder.mkdir(exist_ok=True)
    Image.new("RGB", (WIDTH, HEIGHT)).save(folder / "a.png")
    content = {
        "images": [{"id": 1, "file_name": "a.png", "width": WIDTH, "height": HEIGHT}],
        "categories": [{"id": 1, "name": "thing"}],
        "annotations": [{"image_id": 1, "category_id": 1} | entry for entry in annotations],
    }
    (folder / "labels.json").write_text(json.dumps(content | extra))
    return folder


def varied(folder, seed):
    """A dataset with every kind of segmentation, and its masks by pycocotools."""
    rng, size = np.random.default_rng(seed), (WIDTH, HEIGHT)
    segmentations = [encoded(blob(rng, *size)), uncompressed(blob(rng, *size)), encoded(blob(rng, *size))]
    segmentations += [[star(rng, *size) for _ in range(parts)] for parts in (1, 1, 1, 2, 3)]
    masks = [decoded(segmentation, *size) for segmentation in segmentations]
    entries = [{"segmentation": s, "bbox": bbox_of(m)} for s, m in zip(segmentations, masks, strict=True)]
    return write_coco(folder, entries), np.array(masks)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("format", ["coco", "cvat", "labelstudio", "labelme", "yolo"])
def test_a_round_trip_keeps_every_mask(format, seed, tmp_path, caplog):
    source, masks = varied(tmp_path / "in", seed)
    frcnn.write_dataset(source, tmp_path / "out", format)
    ious = list(map(mask_iou, frcnn.read_dataset(tmp_path / "out")[0].masks, masks))
    assert len(ious) == len(masks)
    assert min(ious) >= (0.98 if format in ("labelme", "yolo") else 1)
    assert "cannot hold" not in caplog.text


@pytest.mark.parametrize("format", ["voc", "csv"])
def test_a_format_that_cannot_hold_outlines_says_so(format, tmp_path, caplog):
    frcnn.write_dataset(varied(tmp_path / "in", 0)[0], tmp_path / "out", format)
    assert "8 outlines were left out" in caplog.text


def test_boxes_alone_can_be_asked_for(cli, tmp_path):
    source, _ = varied(tmp_path / "in", 0)
    assert cli("data", "convert", source, "--to", "yolo", "--out", tmp_path / "out", "--no-masks").status == 0
    assert frcnn.read_dataset(tmp_path / "out")[0].masks is None
    assert json.loads(cli("data", "stats", source, "--json").out)["outlined"] == 8
    assert "outlined" not in json.loads(cli("data", "stats", tmp_path / "out", "--json").out)


def test_outlines_are_not_read_until_they_are_wanted(tmp_path):
    source, _ = varied(tmp_path / "in", 0)
    dataset = frcnn.read_dataset(source)
    write_coco(source, [])
    assert (len(dataset[0].boxes), frcnn.describe_dataset(dataset).outlined) == (8, 8)
    with pytest.raises(frcnn.FrcnnError, match=r"labels\.json has changed since it was read"):
        _ = dataset[0].masks


def test_coco_as_scripts_write_it(tmp_path):
    square = [10, 20, 50, 20, 50, 60, 10, 60]
    entries = [{"segmentation": square}, {"segmentation": [list(map(str, square)), [1, 2]]}]
    entries += [{"bbox": [1, 1, 5, 5], "segmentation": empty} for empty in ([], [[]], None)]
    (image,) = frcnn.read_dataset(write_coco(tmp_path, entries, info=float("nan")))
    assert image.boxes[:2].tolist() == [[10, 20, 50, 60]] * 2
    assert image.masks.sum(axis=(1, 2)).tolist() == [1600, 1600, 0, 0, 0]


@pytest.mark.parametrize(
    ("segmentation", "cause"),
    [
        ({"size": [HEIGHT, WIDTH], "counts": "52"}, "runs do not add up"),
        ({"size": [HEIGHT, WIDTH], "counts": [5, 2]}, "runs do not add up"),
        ([[10, 20, 50, 20, 50]], "not pairs"),
        ([[0.1, 0.2, 0.5, 0.2, 0.5, 0.6]], "not in its box"),
        ("polygon 1", "cannot be read"),
    ],
)
def test_a_bad_outline_costs_only_itself(segmentation, cause, tmp_path):
    entries = [{"bbox": [10, 20, 40, 41], "segmentation": segmentation}, {"segmentation": encoded(RING)}]
    (problem,) = frcnn.check_dataset(write_coco(tmp_path / "in", entries))
    assert all(words in problem.message for words in ("labels.json", cause, "keeps only its box"))
    frcnn.write_dataset(tmp_path / "in", tmp_path / "out", "coco")
    assert frcnn.read_dataset(tmp_path / "out")[0].masks.sum(axis=(1, 2)).tolist() == [0, RING.sum()]


def test_boxes_that_a_converter_wrote_as_polygons_stay_boxes(tmp_path):
    box = {"bbox": [10, 20, 40, 40], "segmentation": [[10, 20, 50, 20, 50, 60, 10, 60]]}
    assert not are_mostly_outlined(frcnn.read_dataset(write_coco(tmp_path / "in", [box])))
    assert are_mostly_outlined(frcnn.read_dataset(varied(tmp_path / "real", 0)[0]))
    frcnn.write_dataset(tmp_path / "in", tmp_path / "out", "yolo")
    assert len(next((tmp_path / "out").glob("labels/**/*.txt")).read_text().split()) == 5


def png(mask, packed=False):
    Image.fromarray(mask).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(zlib.compress(file.getvalue()) if packed else file.getvalue()).decode()


def corners(x1, y1, x2, y2):
    return [[x1, y1], [x2, y1], [x2, y2], [x1, y2]]


def labelme(*shapes):
    return "a.json", {"imagePath": "a.png", "shapes": [{"label": "x", "group_id": 1} | s for s in shapes]}


def supervisely(**shape):
    return "a.png.json", {
        "size": {"width": WIDTH, "height": HEIGHT},
        "objects": [{"classTitle": "x", **shape}],
    }


def via(**shape):
    regions = [{"shape_attributes": shape, "region_attributes": {}}]
    return "via.json", {"a.png1": {"filename": "a.png", "regions": regions}}


def cvat(shape):
    return "annotations.xml", f'<annotations><image id="0" name="a.png">{shape}</image></annotations>'


_X, _Y = np.meshgrid(np.arange(WIDTH) + 0.5, np.arange(HEIGHT) + 0.5)
UPRIGHT_ELLIPSE = np.hypot((_X - 60) / 25, (_Y - 45) / 40) < 1
FILES = {
    "labelme group": (
        labelme(
            {"points": corners(10, 20, 30, 60)}, {"points": [[70, 20], [80, 40]], "shape_type": "rectangle"}
        ),
        TWO_PARTS,
    ),
    "labelme mask in a group": (
        labelme(
            {"points": [[10, 20], [49, 59]], "shape_type": "mask", "mask": png(RING[20:60, 10:50])},
            {"points": corners(70, 20, 80, 40), "shape_type": "polygon"},
        ),
        RING | rectangle(70, 20, 80, 40),
    ),
    "supervisely hole": (
        supervisely(points={"exterior": corners(10, 20, 49, 59), "interior": [corners(20, 30, 29, 39)]}),
        RING,
    ),
    "supervisely bitmap": (
        supervisely(bitmap={"origin": [10, 20], "data": png(RING[20:60, 10:50], True)}),
        RING,
    ),
    "via polygon": (
        via(name="polygon", all_points_x=[10, 50, 50, 10], all_points_y=[20, 20, 60, 60]),
        rectangle(10, 20, 50, 60),
    ),
    "via ellipse": (via(name="ellipse", cx=60, cy=45, rx=40, ry=25, theta=np.pi / 2), UPRIGHT_ELLIPSE),
    "cvat mask": (
        cvat('<mask label="x" rle="0, 4, 2" left="5" top="7" width="3" height="2"/>'),
        rectangle(5, 7, 8, 8) | rectangle(5, 8, 6, 9),
    ),
    "cvat ellipse": (cvat('<ellipse label="x" cx="60" cy="45" rx="25" ry="40"/>'), UPRIGHT_ELLIPSE),
}


@pytest.mark.parametrize("name", FILES)
def test_a_tools_outline_is_read(name, tmp_path):
    (file, content), expected = FILES[name]
    Image.new("RGB", (WIDTH, HEIGHT)).save(tmp_path / "a.png")
    (tmp_path / file).write_text(content if isinstance(content, str) else json.dumps(content))
    (mask,) = frcnn.read_dataset(tmp_path)[0].masks
    assert mask_iou(mask, expected) >= (0.99 if "ellipse" in name else 1)


def test_a_brush_that_label_studio_packed_is_read(tmp_path):
    Image.new("RGB", (5, 3)).save(tmp_path / "a.png")
    # What `mask2rle` of Label Studio's own converter gives for the mask below.
    packed = list(bytes.fromhex("0000003c391bfc6013ffdb008ffe7008fff09800"))
    value = {"format": "rle", "rle": packed, "brushlabels": ["x"]}
    result = {"value": value, "original_width": 5, "original_height": 3}
    task = {"data": {"image": "a.png"}, "annotations": [{"result": [result]}]}
    (tmp_path / "tasks.json").write_text(json.dumps([task]))
    assert frcnn.read_dataset(tmp_path)[0].masks.tolist() == [
        [[0, 1, 1, 0, 0], [0, 1, 0, 0, 1], [0, 0, 0, 0, 0]]
    ]


def test_coco_is_written_with_the_areas_of_the_masks_unless_others_were_stated(tmp_path):
    entries = [{"segmentation": encoded(RING)}, {"segmentation": encoded(RING), "area": 1234}]
    frcnn.write_dataset(write_coco(tmp_path / "in", entries), out := tmp_path / "out.json", "coco")
    assert [entry["area"] for entry in json.loads(out.read_text())["annotations"]] == [
        40 * 40 - 10 * 10,
        1234,
    ]


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_outlines_that_were_drawn_sideways_turn_with_their_boxes(orientation, tmp_path):
    entries = [
        {"segmentation": encoded(RING)},
        {"segmentation": [np.ravel(corners(70, 20, 80, 40)).tolist()]},
    ]
    source, painted = write_coco(tmp_path / "in", entries), Image.fromarray(RING | rectangle(70, 20, 80, 40))
    (exif := Image.Exif())[0x0112] = orientation
    painted.save(source / "a.png", exif=exif)
    frcnn.write_dataset(source, tmp_path / "out", "coco")
    (image,) = frcnn.read_dataset(tmp_path / "out")
    upright = np.asarray(frcnn.draw(image.path, image[:0])).any(axis=2)
    assert np.array_equal(image.masks.any(axis=0), upright)


def test_a_panoptic_file_is_named_for_what_it_is(tmp_path):
    with pytest.raises(frcnn.FrcnnError, match="panoptic"):
        frcnn.read_dataset(write_coco(tmp_path, [{"segments_info": []}]))


def test_folders_called_trainingset_and_testset_are_splits(tmp_path):
    for name in ("trainingset", "TestSet"):
        write_coco(tmp_path / name, [{"bbox": [1, 1, 9, 9]}])
    assert set(frcnn.read_dataset(tmp_path).splits) == {"train", "test"}


def test_a_labelme_group_that_reaches_far_outside_costs_only_its_image(tmp_path):
    Image.new("RGB", (WIDTH, HEIGHT)).save(tmp_path / "a.png")
    Image.new("1", (10, 10), 1).save(painted := io.BytesIO(), "PNG")
    mask = {
        "shape_type": "mask",
        "points": [[0, 0], [9, 9]],
        "mask": base64.b64encode(painted.getvalue()).decode(),
    }
    square = {"points": [[20, 20], [90_000, 20], [90_000, 90_000], [20, 90_000]]}
    shapes = [shape | {"label": "cat", "group_id": 1} for shape in (mask, square)]
    (tmp_path / "a.json").write_text(json.dumps({"shapes": shapes}))
    expected = np.zeros((HEIGHT, WIDTH), bool)
    expected[:10, :10] = expected[20:, 20:] = True
    assert np.array_equal(frcnn.read_dataset(tmp_path)[0].masks, [expected])


@pytest.mark.parametrize("format", ["coco", "cvat", "labelstudio", "labelme", "yolo"])
def test_an_absent_image_that_is_too_large_for_masks_keeps_its_boxes(format, tmp_path, caplog):
    triangles = {"bbox": [0, 0, 40, 30], "segmentation": [[0, 0, 9, 0, 0, 9], [40, 30, 20, 30, 40, 20]]}
    vast = {"id": 1, "file_name": "vast.png", "width": 70_000, "height": 70_000}
    (write_coco(tmp_path / "in", [triangles], images=[vast]) / "a.png").unlink()
    frcnn.write_dataset(tmp_path / "in", tmp_path / "out", format)
    assert "labels.json gives an image the size 70000x70000" in caplog.text
    with pytest.raises(frcnn.FrcnnError, match="has no outlines"):
        frcnn.evaluate(tmp_path / "in", [], iou_type="segm")
