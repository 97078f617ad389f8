"""Drawings, and how results show themselves in a notebook."""

import re
from base64 import b64decode
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from PIL import Image

import frcnn
from frcnn.data.images import read_image
from frcnn.report.overlay import CaptionLayout
from frcnn.report.palette import class_colour
from frcnn.structures.boxes import Size
from shapes import CLASSES

GREY = Image.new("RGB", (300, 200), "grey")
FOUND = frcnn.Detections(
    np.array([[50.0, 60, 150, 160]]), np.array([0.875]), np.array([1]), ("cat", "<b>dog"), 300, 200
)


def rows_of(html):
    return [re.findall("<t[dh]>(.*?)</t", row) for row in re.findall("<tr>(.*?)</tr>", html)]


def pictures_of(html):
    return [read_image(b64decode(text)) for text in re.findall('base64,(.*?)"', html)]


def test_the_colours_of_twenty_classes_differ_and_carry_black_text():
    colours = np.array([class_colour(label) for label in range(20)])
    assert min(np.linalg.norm(a - b) for a, b in combinations(colours, 2)) > 50
    luminance = ((colours / 255 + 0.055) / 1.055) ** 2.4 @ [0.2126, 0.7152, 0.0722]
    assert ((luminance + 0.05) / 0.05).min() >= 4.5  # WCAG's contrast for small text


@pytest.mark.parametrize("seed", range(8))
def test_captions_cover_neither_each_other_nor_over_a_quarter_of_an_object(seed):
    rng = np.random.default_rng(seed)
    corners = rng.integers(0, 240, (40, 2))
    boxes = np.hstack([corners, corners + rng.integers(4, 60, (40, 2))])
    layout, covered = CaptionLayout(boxes, Size(300, 300)), np.zeros((300, 300), int)
    places = [place for index in range(len(boxes)) if (place := layout.place(index, 40, 12))]
    for x1, y1, x2, y2 in np.array(places, int):
        covered[y1:y2, x1:x2] += 1
    assert len(places) > 15
    assert np.count_nonzero(covered) == len(places) * 40 * 12
    assert max(covered[y1:y2, x1:x2].mean() for x1, y1, x2, y2 in boxes) <= 0.25


def test_the_options_of_a_drawing():
    def painted(found=FOUND, **options):
        return (np.asarray(frcnn.draw(GREY, found, **options)) != 128).any(axis=2).sum()

    assert painted(captions=False, line_width=5) == 101**2 - 91**2
    assert painted(captions=False) < painted(scores=False) < painted() < painted(font_size=16)
    assert painted(replace(FOUND, track_ids=np.array([7]))) > painted()
    with pytest.raises(frcnn.FrcnnError, match="font_size must be a whole number"):
        painted(font_size=0)
    with pytest.raises(frcnn.FrcnnError, match=r"found\[:1\]"):
        painted(FOUND[0])


def test_detections_show_their_photo_and_their_rows(tmp_path):
    found = replace(FOUND, image=tmp_path / '"a".png')
    assert repr(found) == '<Detections in "a".png (300x200): 1 <b>dog>'
    assert "There is no picture" in found._repr_html_()
    GREY.save(found.image)
    html = found._repr_html_()
    assert rows_of(html)[1:] == [["0", "&lt;b&gt;dog", "0.88", "50", "60", "150", "160"]]
    assert "<b>" not in html
    assert '"a"' not in html
    assert pictures_of(html)[0].getpixel((50, 110)) == pytest.approx(class_colour(1), abs=40)
    assert "first 20 of 30 rows" in FOUND[[0] * 30]._repr_html_()


def test_a_dataset_is_indexed_and_iterated(few_shapes):
    data = frcnn.read_dataset(few_shapes)
    assert [image.path for image in data] == [sample.path for sample in data.samples]
    last, objects = data[-1], data.samples[-1].objects
    assert last.boxes.tolist() == objects["box"].tolist()
    assert last.names == [CLASSES[label] for label in objects["label"]]
    assert (last.width, last.height) == Image.open(last.path).size
    assert last[:1].ignored.tolist() == [False]
    assert data[2:4].samples == data[[2, 3]].samples == data.samples[2:4]
    assert data[["val" in image.splits for image in data]].samples == data.split("val").samples
    assert frcnn.evaluate(data, list(data.split("test"))).summary["AP"] == pytest.approx(1)
    with pytest.raises(IndexError):
        data[13]
    with pytest.raises(frcnn.FrcnnError, match=r"data\.split"):
        data["train"]


def test_a_dataset_shows_some_photos_and_its_counts(few_shapes):
    data = frcnn.read_dataset(few_shapes)
    header, images, *classes = rows_of(html := data._repr_html_())
    assert (header[1:], images[1:]) == (["test", "train", "val", "all"], ["2", "8", "3", "13"])
    names = [name for image in data for name in image.names]
    assert {row[0]: int(row[-1]) for row in classes} == {name: names.count(name) for name in CLASSES}
    assert (len(pictures_of(html)), len(pictures_of(data[:0]._repr_html_()))) == (6, 0)


def test_scores_show_a_row_for_each_class():
    truth = [{"boxes": [[0, 0, 10, 10], [20, 0, 30, 10]], "labels": ["cat", "dog"]}]
    scores = frcnn.evaluate_arrays(truth, [{"boxes": [[0, 0, 10, 10]], "labels": ["cat"], "scores": [0.9]}])
    assert repr(scores).startswith("<Scores by coco on 1 image: AP 0.500, AP50 0.500")
    rows = rows_of(scores._repr_html_())[1:]
    assert [row[:3] for row in rows] == [
        ["(all)", "2", "0.500"],
        ["cat", "1", "1.000"],
        ["dog", "1", "0.000"],
    ]
    assert rows[1][-1] == "-"  # there is no large object


def test_true_labels_are_drawn_without_a_score(few_shapes):
    image = frcnn.read_dataset(few_shapes)[0]
    plain = frcnn.draw(image.path, image, scores=False, font_size=5)
    assert frcnn.draw(image.path, image, font_size=5) == plain


def test_a_caption_gives_the_highest_threshold_that_keeps_its_box():
    def drawn(score):
        return frcnn.draw(GREY, replace(FOUND, scores=np.float32([score])))

    assert drawn(0.7) == drawn(0.709) != drawn(0.699)  # float32 rounds 0.7 down


def test_no_caption_lies_under_the_counts():
    found = replace(FOUND, boxes=np.array([[5.0, 18, 100, 120]]))
    tracked = frcnn.Tracker(lines=[(250, 0, 250, 200)], zones=[(200, 150, 290, 150, 290, 190)]).update(found)

    def coloured(found, **options):
        return (np.asarray(frcnn.draw(GREY, found, **options)) == class_colour(1)).all(axis=2).sum()

    caption = coloured(found) - coloured(found, captions=False)
    assert coloured(tracked) - coloured(tracked, captions=False) > 0.8 * caption
