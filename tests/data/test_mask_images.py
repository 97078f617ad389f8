"""Masks in image files, beside boxes or as the only labels."""

import numpy as np
import pytest
from PIL import Image, ImageFilter

import frcnn
from blobs import HEIGHT, RING, TWO_PARTS, WIDTH, mask_iou, rectangle
from frcnn.data.cleaning import clean

LEFT, RIGHT = rectangle(10, 20, 30, 60), rectangle(70, 20, 80, 40)
NUMBERED = (LEFT + 2 * RIGHT).astype(np.uint8)


def save(root, files):
    """Write arrays as pictures, and None as a blank photo."""
    for name, pixels in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        picture = Image.new("RGB", (WIDTH, HEIGHT)) if pixels is None else Image.fromarray(pixels)
        picture.save(root / name)
    return root


def coloured(*layers):
    return sum(mask[..., None] * np.array(colour) for mask, colour in layers).astype(np.uint8)


def write_voc(root, boxes, size=(WIDTH, HEIGHT)):
    for name in ("Annotations", "JPEGImages", "SegmentationObject"):
        (root / name).mkdir()
    tags = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    objects = "".join(f"<object><name>x</name>{tags.format(*box)}</object>" for box in boxes)
    (root / "Annotations/a.xml").write_text(f"<annotation><filename>a.jpg</filename>{objects}</annotation>")
    Image.new("RGB", size).save(root / "JPEGImages/a.jpg")


@pytest.mark.parametrize("mode", ["P", "L", "I;16", "RGB"])
def test_a_png_mask_gives_each_box_its_own_object(mode, tmp_path):
    write_voc(tmp_path, [(71, 21, 80, 40), (100, 70, 110, 80), (11, 21, 50, 60)])
    values = (RING + 2 * rectangle(70, 20, 80, 40)).astype(np.uint16 if mode == "I;16" else np.uint8)
    image = Image.fromarray(values)
    if mode in ("P", "RGB"):
        image = Image.fromarray(np.where(rectangle(20, 30, 30, 40) & (mode == "P"), np.uint8(255), values))
        image.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0] + [9] * 759)
    image.convert(mode).save(tmp_path / "SegmentationObject/a.png")
    dataset = frcnn.read_dataset(tmp_path)
    assert (len(dataset), dataset.format, dataset.warnings) == (1, "voc", ())
    assert np.array_equal(dataset[0].masks, [rectangle(70, 20, 80, 40), rectangle(0, 0, 0, 0), RING])


def test_a_masks_object_without_a_box_is_a_problem(tmp_path):
    write_voc(tmp_path, [(11, 21, 30, 60)])
    Image.fromarray(TWO_PARTS).save(tmp_path / "SegmentationObject/a.png")
    assert np.array_equal(frcnn.read_dataset(tmp_path)[0].masks, [rectangle(10, 20, 30, 60)])
    (problem,) = frcnn.check_dataset(tmp_path)
    assert "a.png has 1 object(s) that fit none" in problem.message


def test_a_labelled_photo_is_no_mask_whatever_its_name(tmp_path):
    for stem in ("face", "face_mask"):
        Image.new("RGB", (WIDTH, HEIGHT), "white").save(tmp_path / f"{stem}.png")
        (tmp_path / f"{stem}.txt").write_text("0 0.5 0.5 0.9 0.9")
    assert [image.masks for image in frcnn.read_dataset(tmp_path)] == [None, None]


def test_a_png_mask_of_another_size_is_named(tmp_path):
    write_voc(tmp_path, [(11, 21, 50, 60)], size=(240, 180))
    Image.fromarray(RING).save(tmp_path / "SegmentationObject/a.png")
    (problem,) = frcnn.check_dataset(tmp_path)
    assert "a.png measures 120x90, but its image 240x180" in problem.message


@pytest.mark.parametrize(
    "files",
    [
        {"images/a.jpg": None, "masks/a.png": NUMBERED},
        {"images/a.jpg": None, "labels/a.png": NUMBERED},
        {"images/a.tif": None, "masks/a.tif": NUMBERED.astype(np.int32) * 1000},
        {"a.png": None, "a_masks.png": NUMBERED.astype(np.uint16)},
        {"a.jpg": None, "a_mask.png": TWO_PARTS * np.uint8(255)},
        {"a.jpg": None, "a_mask.png": TWO_PARTS * np.uint8(1)},
        {"a.jpg": None, "a_mask.png": coloured((TWO_PARTS, (200, 0, 0)))},
        {"a/images/a.png": None, "a/masks/x.png": LEFT, "a/masks/y.png": RIGHT},
    ],
)
def test_masks_alone_are_a_dataset_however_they_were_saved(files, tmp_path):
    (image,) = frcnn.read_dataset(save(tmp_path, files))
    assert image.names == ["object"] * 2
    assert np.array_equal(image.masks, [LEFT, RIGHT])
    assert frcnn.check_dataset(tmp_path) == []


def test_the_greys_of_a_soft_edge_are_no_objects(tmp_path):
    soft = Image.fromarray(TWO_PARTS * np.uint8(255)).filter(ImageFilter.GaussianBlur(1))
    (image,) = frcnn.read_dataset(save(tmp_path, {"a.jpg": None, "a_mask.png": np.array(soft)}))
    assert [mask_iou(*pair) > 0.95 for pair in zip(image.masks, (LEFT, RIGHT), strict=True)] == [True, True]


def test_one_value_is_one_object_if_other_masks_number_theirs(tmp_path):
    files = {"a.jpg": None, "a_mask.png": TWO_PARTS * np.uint8(1), "b.jpg": None, "b_mask.png": NUMBERED}
    assert list(map(len, frcnn.read_dataset(save(tmp_path, files)))) == [1, 2]


def test_a_binary_mask_is_split_only_as_far_as_its_boxes_ask(tmp_path):
    for name, boxes, masks in (
        ("two", [(11, 21, 30, 60), (71, 21, 80, 40)], [LEFT, RIGHT]),
        ("one", [(11, 21, 80, 60)], [TWO_PARTS]),
    ):
        (tmp_path / name).mkdir()
        write_voc(tmp_path / name, boxes)
        save(tmp_path / name, {"SegmentationObject/a.png": TWO_PARTS * np.uint8(1)})
        assert np.array_equal(frcnn.read_dataset(tmp_path / name)[0].masks, masks)


@pytest.mark.parametrize(
    ("mask", "words"),
    [
        (sum(rectangle(x, 5, x + 4, 9) for x in range(0, 100, 10)) + 2 * LEFT, "marks classes"),
        (255 * ~TWO_PARTS, "not black"),
    ],
)
def test_what_is_no_mask_of_instances_is_left_out_and_named(mask, words, tmp_path):
    files = {"a.jpg": None, "a_mask.png": mask.astype(np.uint8), "b.jpg": None, "b_mask.png": NUMBERED}
    dataset = frcnn.read_dataset(save(tmp_path, files))
    (warning,) = dataset.warnings
    assert (len(dataset), "a_mask.png" in warning, words in warning) == (1, True, True)


def test_labelmes_export_has_classes_and_its_visualisations_are_no_photos(tmp_path):
    files = {"JPEGImages/a.jpg": None, "SegmentationObjectVisualization/a.jpg": None}
    files |= {
        "SegmentationObject/a.png": NUMBERED,
        "SegmentationClass/a.png": (2 * LEFT + RIGHT).astype(np.uint8),
    }
    (save(tmp_path, files) / "class_names.txt").write_text("_background_\ncat\ndog\n")
    (image,) = frcnn.read_dataset(tmp_path)
    assert image.names == ["dog", "cat"]


def test_cvats_export_keeps_the_objects_that_are_only_in_its_masks(tmp_path):
    write_voc(tmp_path, [(11, 21, 30, 60)])
    classes = coloured((TWO_PARTS, (0, 128, 0)))
    save(tmp_path, {"SegmentationObject/a.png": NUMBERED, "SegmentationClass/a.png": classes})
    legend = "# label:color_rgb:parts:actions\nbackground:0,0,0::\nx:128,0,0::\nstar:0,128,0::\n"
    (tmp_path / "labelmap.txt").write_text(legend)
    (image,) = frcnn.read_dataset(tmp_path)
    assert image.names == ["x", "star", "star"]
    assert np.array_equal(image.masks, [np.zeros_like(LEFT), LEFT, RIGHT])


def test_labelmes_xml_has_masks_in_files_and_rectangles_that_are_no_outlines(tmp_path):
    points = "".join(f"<pt><x>{x}</x><y>{y}</y></pt>" for x, y in [(1, 1), (9, 1), (9, 9), (1, 9)])
    box = "<box><xmin>10</xmin><ymin>20</ymin><xmax>50</xmax><ymax>60</ymax></box>"
    shapes = [
        f"<type>bounding_box</type><polygon>{points}</polygon>",
        f"<segm><mask>a_mask_1.png</mask>{box}</segm>",
    ]
    objects = "".join(f"<object><name>x</name>{shape}</object>" for shape in shapes)
    save(tmp_path, {"a.jpg": None, "Masks/a_mask_1.png": coloured((RING, (255, 203, 0, 153)))})
    (tmp_path / "a.xml").write_text(f"<annotation><filename>a.jpg</filename>{objects}</annotation>")
    assert np.array_equal(frcnn.read_dataset(tmp_path)[0].masks, [np.zeros_like(RING), RING])


@pytest.mark.parametrize(("has_boxes", "is_mask_resized"), [(True, False), (True, True), (False, False)])
def test_masks_follow_a_photo_that_was_resized_after_labelling(has_boxes, is_mask_resized, tmp_path):
    def doubled(pixels):
        return pixels.repeat(2, axis=0).repeat(2, axis=1)

    save(tmp_path, {"masks/a.png": doubled(NUMBERED) if is_mask_resized else NUMBERED})
    if has_boxes:
        write_voc(tmp_path, [(11, 21, 30, 60), (71, 21, 80, 40)], (2 * WIDTH, 2 * HEIGHT))
        labels, size = (
            tmp_path / "Annotations/a.xml",
            f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>",
        )
        labels.write_text(labels.read_text().replace("<object>", f"{size}<object>", 1))
    else:
        Image.new("RGB", (2 * WIDTH, 2 * HEIGHT)).save(tmp_path / "a.jpg")
    (image,) = clean(frcnn.read_dataset(tmp_path), outlines=True)[0]
    assert list(map(mask_iou, image.masks, map(doubled, (LEFT, RIGHT)))) == pytest.approx([1, 1], abs=0.03)


FAR = rectangle(100, 70, 110, 80)
CLASSES = (LEFT + FAR + 2 * RIGHT).astype(np.uint8)
PAINTED = coloured((LEFT | FAR, (255, 0, 0)), (RIGHT, (0, 0, 9)))


@pytest.mark.parametrize(
    ("mask", "pixels", "legend", "text"),
    [
        ("a_mask.png", CLASSES, "_classes.csv", "Pixel Value, Class\n0, background\n1, cat\n2, dog"),
        ("a_mask.png", np.dstack([CLASSES] * 3), "class_names.txt", "_background_\ncat\ndog"),
        ("masks/a.png", PAINTED, "class_dict.csv", "name,r,g,b\nvoid,0,0,0\ncat,255,0,0\ndog,0,0,9"),
        ("masks/a.png", CLASSES, "dataset_meta.json", '{"label_map": {"1": "cat", "2": "dog"}}'),
        (
            "SegmentationClass/a.png",
            PAINTED,
            "labelmap.txt",
            "background:0,0,0::\ncat:255,0,0::\ndog:0,0,9::",
        ),
    ],
)
def test_each_region_of_a_named_class_is_an_object(mask, pixels, legend, text, tmp_path):
    (save(tmp_path, {"a.jpg": None, mask: pixels}) / legend).write_text(text)
    dataset = frcnn.read_dataset(tmp_path)
    assert (dataset[0].names, dataset.warnings) == (["cat", "cat", "dog"], ())
    assert np.array_equal(dataset[0].masks, [LEFT, FAR, RIGHT])


@pytest.mark.parametrize(("other", "names"), [(CLASSES, ["1", "1", "2"]), (RIGHT * np.uint8(2), ["2"])])
def test_classes_without_names_are_told_from_objects(other, names, tmp_path):
    files = {"a.jpg": None, "a_mask.png": CLASSES, "b.jpg": None, "b_mask.png": other}
    dataset = frcnn.read_dataset(save(tmp_path, files))
    assert [image.names for image in dataset] == [["1", "1", "2"], names]
    assert ["seem to be classes" in warning for warning in dataset.warnings] == [True]


def test_an_object_in_distant_places_is_named(tmp_path):
    (warning,) = frcnn.read_dataset(save(tmp_path, {"a.jpg": None, "a_mask.png": CLASSES})).warnings
    assert "a_mask.png has one value in distant places" in warning


def test_a_mask_of_classes_gives_each_box_its_own_region(tmp_path):
    write_voc(tmp_path, [(11, 21, 30, 60), (101, 71, 110, 80), (71, 21, 80, 40)])
    save(tmp_path, {"masks/a.png": CLASSES})
    assert np.array_equal(frcnn.read_dataset(tmp_path)[0].masks, [LEFT, FAR, RIGHT])


def test_specks_are_no_objects_and_an_empty_mask_may_have_any_size(tmp_path):
    files = {"a.jpg": None, "a_mask.png": (LEFT | rectangle(90, 5, 92, 7)) * np.uint8(1)}
    save(tmp_path, files | {"b.jpg": None, "b_mask.png": np.zeros((5, 5), np.uint8)})
    (tmp_path / "_classes.csv").write_text("Pixel Value, Class\n1, cat")
    dataset = frcnn.read_dataset(tmp_path)
    assert [image.names for image in dataset] == [["cat"], []]
    assert ["1 specks" in warning for warning in dataset.warnings] == [True]


def test_exports_side_by_side_keep_their_own_masks_and_share_a_list_above_them(tmp_path):
    whole = np.ones_like(LEFT)
    files = dict.fromkeys(
        f"{name}.jpg" for name in ("cat/JPEGImages/a", "dog/JPEGImages/a", "dog/JPEGImages/b")
    )
    files |= {"cat/SegmentationClass/a.png": coloured((LEFT, (255, 0, 0)))}
    for stem, pixels in (("a", RIGHT), ("b", whole)):
        files[f"dog/SegmentationObject/{stem}.png"] = coloured((pixels, (128, 0, 0)))
        files[f"dog/SegmentationClass/{stem}.png"] = coloured((pixels, (0, 0, 9)))
    (save(tmp_path, files) / "labelmap.txt").write_text("background:0,0,0::\ncat:255,0,0::\ndog:0,0,9::")
    dataset = frcnn.read_dataset(tmp_path)
    assert ([image.names for image in dataset], dataset.warnings) == ([["cat"], ["dog"], ["dog"]], ())
    assert np.array_equal([image.masks[0] for image in dataset], [LEFT, RIGHT, whole])


@pytest.mark.parametrize(
    ("photos", "others", "masks"),
    [
        (["train/a.jpg"], ["visualizations/a.jpg"], ["train/a_mask.png"]),
        (["images/a.jpg"], ["overlays/a.jpg"], ["masks/a.png"]),
        (["x/images/a.jpg"], ["y/images/b.jpg"], ["x/masks/a.png", "x/masks/b.png"]),
        (["images/a.jpg", "more/images/a.jpg"], [], ["masks/a.png", "more/masks/a.png"]),
        (["images/a.jpg", "more/b.jpg"], [], ["masks/a.png", "masks/b.png"]),
    ],
)
def test_a_mask_labels_only_its_own_image(photos, others, masks, tmp_path):
    dataset = frcnn.read_dataset(
        save(tmp_path, dict.fromkeys(photos + others) | dict.fromkeys(masks, NUMBERED))
    )
    labelled = [image.path.relative_to(tmp_path).as_posix() for image in dataset if len(image)]
    assert (labelled, dataset.warnings) == (photos, ())


def test_a_mask_that_is_as_near_to_two_images_is_named(tmp_path):
    files = {"day/a.jpg": None, "night/a.jpg": None, "masks/a.png": NUMBERED}
    (warning,) = frcnn.read_dataset(save(tmp_path, files)).warnings
    assert "taken for the mask of both" in warning


def test_a_close_up_is_kept_among_masks_with_black_backgrounds(tmp_path):
    masks = {"a_mask.png": ~LEFT, "b_mask.png": LEFT, "c_mask.png": RIGHT}
    dataset = frcnn.read_dataset(save(tmp_path, dict.fromkeys(["a.jpg", "b.jpg", "c.jpg"]) | masks))
    assert np.array_equal([image.masks[0] for image in dataset], [~LEFT, LEFT, RIGHT])
    assert ["close-up" in warning for warning in dataset.warnings] == [True]
