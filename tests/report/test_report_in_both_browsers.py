"""The report and the comparison, in Chromium and in Firefox."""

import json
import re
import shutil
import subprocess
from base64 import b64decode

import numpy as np
import pytest

import frcnn
from frcnn.data.images import read_image
from layouts import write_voc
from scenes import few_resamples, write_results, write_truth

BOX = [10, 10, 40, 70]


def one_object_each(labels):
    return [{"boxes": [BOX], "labels": [label], "scores": [0.9]} for label in labels]


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    with few_resamples:
        for count in (20, 80):
            found = one_object_each(f"kind{label:02}" for label in range(count))
            frcnn.evaluate_arrays(found, found, protocol="voc2010", report=folder / f"{count}.html")

        # Ants are lost and bees are gained. Cats stay, and there is only one dog.
        labels = [0] * 20 + [1] * 20 + [2] * 6 + [3]
        truth = write_truth(
            folder / "pets/labels.json", one_object_each(labels), ["ant", "bee", "cat", "dog"]
        )
        files = {}
        for name, blind in (("old", {1, 3}), ("new", {0})):
            found = one_object_each(labels)
            for image in found:
                image["boxes"] = [[60, 10, 90, 70] if image["labels"][0] in blind else BOX]
            files[name] = write_results(folder / f"{name}.json", found)
        frcnn.compare(truth, files, protocol="voc2010", report=folder / "compared.html")

        people = one_object_each([0] * 2)
        truth = write_truth(folder / "people/labels.json", people, ["person"])
        found = write_results(folder / "people.json", people)
        frcnn.evaluate(truth, found, protocol="citypersons", report=folder / "missed.html")
        frcnn.compare(truth, {"a": found, "b": found}, protocol="citypersons", report=folder / "rates.html")

        write_voc(folder / "voc", {"a": [("cat", 60, 10, 90, 70), ("dog", *BOX, "difficult")]})
        cats = frcnn.Detections(
            np.array([BOX, [60, 10, 90, 70]]), np.array([0.9, 0.8]), np.array([0, 0]), ("cat",), 100, 80
        )
        frcnn.evaluate(folder / "voc", [cats], protocol="voc2010", report=folder / "difficult.html")

        # The two triangles share a third of their union.
        truth = write_truth(folder / "masks/labels.json", people[:1], ["leaf"], with_images=True)
        content = json.loads(truth.read_text())
        content["annotations"][0]["segmentation"] = [[10, 10, 40, 10, 10, 70]]
        content["images"][0] |= {"width": 100, "height": 80}
        truth.write_text(json.dumps(content))
        loose = content["annotations"][0] | {"segmentation": [[10, 10, 40, 10, 40, 70]]}
        (found := folder / "masks.json").write_text(json.dumps([loose]))
        frcnn.evaluate(truth, found, iou_type="segm", report=folder / "masks.html")
        frcnn.compare(truth, {"a": found, "b": found}, iou_type="segm", report=folder / "both-masks.html")
    return folder


def text_of(page, path, selector="body"):
    page.goto(path.as_uri())
    return page.evaluate(f"document.querySelector('{selector}').innerText")


def test_printing_keeps_every_class(each_browser, pages):
    if not shutil.which("pdftotext"):
        pytest.skip("pdftotext is not on the PATH")
    each_browser.goto((pages / "80.html").as_uri())
    printed = subprocess.check_output(["pdftotext", "-layout", "-", "-"], input=each_browser.pdf()).decode()
    for table in printed.partition("The worst come")[2].split("Errors by class"):
        assert len(set(re.findall(r"kind\d\d", table))) == 80


@pytest.mark.parametrize("size", [(1366, 625), (390, 700)], ids=["laptop", "phone"])
def test_the_matrix_shows_all_its_rows(each_browser, size, pages):
    each_browser.set_viewport_size(dict(zip(("width", "height"), size, strict=True)))
    assert "(background)" in text_of(each_browser, pages / "20.html", "#matrix")
    frame = "document.querySelector('#matrix').parentNode"
    assert each_browser.evaluate(f"{frame}.scrollHeight - {frame}.clientHeight") <= 1


def test_a_report_on_masks_speaks_of_masks_and_shows_them(each_browser, pages):
    for name in ("both-masks.html", "masks.html"):
        text = text_of(each_browser, pages / name)
        assert ("loose mask" in text, "box" in text.lower()) == (True, False)
    crop = read_image(b64decode(each_browser.evaluate("document.images[0].src").partition(",")[2]))
    red, green, _ = np.asarray(crop, int)[crop.height // 2].T
    # This row crosses the detection's diagonal and its right side, and the object's left side.
    assert (red - green > 150).sum() >= 5
    assert (green - red > 130).sum() >= 4


def test_a_detection_on_a_difficult_object_of_another_class_has_the_wrong_class(each_browser, pages):
    assert "cat 0.9, labelled dog (a difficult object)" in text_of(each_browser, pages / "difficult.html")
    costs = (
        "[...document.querySelectorAll('#errors .cost')].map(c => [c.parentNode.dataset.kind, c.innerText])"
    )
    costs = dict(each_browser.evaluate(costs))
    assert (costs["wrong class"], costs["background"]) == ("0.500", "0.000")  # false, and then right


def test_a_comparison_sums_up_the_classes_that_changed(each_browser, pages):
    summary = text_of(each_browser, pages / "compared.html", "#changes-B")
    assert "Worse in 1 class: ant -1.000." in summary
    assert "Better in 1 class: bee +1.000." in summary
    assert "The same in 1 class. Too few images for a verdict in 1 class." in summary


def test_the_command_sums_them_up_too(cli, pages):
    files = "--detections", pages / "old.json", "--detections", pages / "new.json"
    printed = cli("evaluate", pages / "pets/labels.json", *files, "--protocol", "voc2010").out
    assert printed.endswith("B is better in 1 class: bee\n\nB is worse in 1 class: ant\n")


def test_a_miss_rate_says_beside_it_that_lower_is_better(each_browser, pages):
    for name, part in [
        ("missed", ".lead"),
        ("missed", "#classes"),
        ("rates", ".lead"),
        ("rates", "#against-B"),
    ]:
        assert "lower is better" in text_of(each_browser, pages / f"{name}.html", part)
    assert "lower is better" not in text_of(each_browser, pages / "compared.html")
