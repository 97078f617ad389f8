"""The server's page, in Chromium and in Firefox."""

import threading
from dataclasses import replace

import pytest
from PIL import Image

from firefox import wait_for
from frcnn import Detector
from frcnn.server import app
from frcnn.structures.shapes import Polygons
from serving import Scripted, serving

LAPTOP, PHONE = {"width": 1280, "height": 720}, {"width": 390, "height": 700}
OBJECTS = [
    (0, 0.91, (0.1, 0.2, 0.5, 0.6)),
    (1, 0.906, (0.6, 0.6, 0.9, 0.9)),
    (2, 0.7, (0.4, 0.4, 0.42, 0.42)),
]
PETS = Scripted(["cat", "dog", "fox", "emu"], OBJECTS)


class Masking(Scripted):
    gives_masks = True

    def detect(self, pixels, selection, proposals):
        (found,) = super().detect(pixels, selection, proposals)
        return [replace(found, shapes=(Polygons.of([0, 0, 30, 0, 0, 30]),) * len(found))]


@pytest.fixture(scope="module")
def photo(tmp_path_factory):
    Image.new("RGB", (100, 100)).save(path := tmp_path_factory.mktemp("photos") / "a.png")
    return path


@pytest.fixture(scope="module")
def pets():
    with serving(Detector(PETS)) as client:
        yield client


def text_of(page, selector):
    return page.evaluate(f"document.querySelector('{selector}').innerText")


def texts_of(page, selector):
    return page.evaluate(f"[...document.querySelectorAll('{selector}')].map(one => one.textContent)")


def wait_for_status(page, words):
    wait_for(lambda: words in text_of(page, "#status"), 20)


def visit(page, client):
    page.goto(str(client.base_url))
    wait_for(lambda: texts_of(page, "#classes label"))


def show(page, client, photo):
    visit(page, client)
    page.set_input_files("#file", photo)
    wait_for_status(page, "a.png: 3 objects")


@pytest.mark.parametrize("size", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_a_second_click_finds_the_class_that_the_first_has_hidden(each_browser, size, pets, photo):
    page = each_browser
    page.set_viewport_size(size)
    show(page, pets, photo)
    page.evaluate("scrollTo(0, 9999)")
    places = "[...document.querySelectorAll('#found input')].map(box => box.getBoundingClientRect().toJSON())"
    before = page.evaluate(places)
    for place in before:
        for boxes in (2, 3):
            page.mouse.click(place["x"] + 5, place["y"] + 5)
            assert (len(texts_of(page, ".box")), page.evaluate(places)) == (boxes, before)


def test_the_tab_key_reads_each_detection_after_the_controls(each_browser, pets, photo):
    page = each_browser
    show(page, pets, photo)
    page.evaluate("[...document.querySelectorAll('#others input')].at(-1).focus()")
    for label in (
        "cat 91%, from 10, 20 to 50, 60",
        "dog 90%, from 60, 60 to 90, 90",
        "fox 70%, from 40, 40 to 42, 42",
    ):
        page.keyboard.press("Tab")
        assert page.evaluate("document.activeElement.title") == label
        assert page.evaluate("getComputedStyle(document.activeElement.firstChild).visibility") == "visible"


def test_a_box_stays_at_the_threshold_that_its_caption_gives(each_browser, pets, photo):
    show(each_browser, pets, photo)
    captions = texts_of(each_browser, ".box span")
    for percent in (70, 71, 90, 91, 92):
        slider = f"Object.assign(document.querySelector('#threshold'), {{value: {percent / 100}}})"
        each_browser.evaluate(f"{slider}.dispatchEvent(new Event('input'))")
        assert texts_of(each_browser, ".box span") == [one for one in captions if int(one[-3:-1]) >= percent]


@pytest.mark.parametrize(
    ("stuck", "report"),
    # The first stops the server's every answer, and the second only its detections.
    [("class_colour", "does not answer, and may be frozen"), ("decode_image", "is up, but has not finished")],
)
def test_a_server_that_is_stuck_is_reported_and_its_late_answer_is_shown(
    each_browser, stuck, report, pets, photo, monkeypatch
):
    page = each_browser
    visit(page, pets)
    page.evaluate("void (window.setInterval = (set => (job, delay) => set(job, delay / 30))(setInterval))")
    released = threading.Event()
    original = getattr(app, stuck)
    monkeypatch.setattr(app, stuck, lambda *given: released.wait() and original(*given))
    try:
        page.set_input_files("#file", photo)
        wait_for_status(page, f"a.png: the server {report}")
    finally:
        released.set()
    wait_for_status(page, "a.png: 3 objects")
    assert page.evaluate("document.querySelector('#retry').hidden")


def test_the_page_says_how_to_get_masks_and_can_hide_them(each_browser, pets, photo):
    page = each_browser
    visit(page, pets)
    assert "frcnn serve --masks" in text_of(page, "aside")
    assert "Show masks" not in text_of(page, "aside")
    with serving(Detector(Masking(PETS.classes, OBJECTS))) as client:
        show(page, client, photo)
        assert "--masks" not in text_of(page, "aside")
        assert len(texts_of(page, "#outlines path")) == 3
        page.evaluate("document.querySelector('#masks').click()")
        assert (len(texts_of(page, "#outlines path")), len(texts_of(page, ".box"))) == (0, 3)


def test_text_that_starts_like_an_image_is_called_no_image(each_browser, pets, tmp_path):
    visit(each_browser, pets)
    (tmp_path / "cars.csv").write_text("BMW,car\n" * 20)
    each_browser.set_input_files("#file", tmp_path / "cars.csv")
    wait_for_status(each_browser, "cars.csv: the upload is not an image")
