"""The server's page, in a browser, on a desktop's screen and on a phone's."""

import io
from itertools import combinations

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image
from playwright.sync_api import expect

from frcnn import Detector
from frcnn.server.app import Limits
from serving import Scripted, serving

MARKUP = "<img src=x onerror=alert(1)>"
PETS = Scripted(
    ["cat", "dog", MARKUP],
    [
        (0, 0.9, (0.1, 0.2, 0.5, 0.6)),
        (0, 0.7, (0.6, 0.6, 0.9, 0.9)),
        (2, 0.6, (0.6, 0, 1, 0.3)),
        (1, 0.03, (0, 0, 1, 1)),
    ],
    best_thresholds={"cat": 0.8, "dog": 0.03},
)
EIGHTY = [f"class {label}" for label in range(80)]
# 40 wide and 60 high. Only the top left quarter is white, so any turn or flip shows.
UPRIGHT = np.kron([[255, 0], [0, 0]], np.ones((30, 20))).astype(np.uint8)

expect.set_options(timeout=30_000)


def upload(name="a.png", image=None, **options):
    content = io.BytesIO()
    content.name = name
    (image or Image.fromarray(UPRIGHT)).save(content, **options)
    return {"name": name, "mimeType": "application/octet-stream", "buffer": content.getvalue()}


def choose(page, files, status):
    page.set_input_files("#file", files)
    expect(page.locator("#status")).to_contain_text(status)


def drop(page, paths=(), items=()):
    """As from a file manager. A DataTransfer that a script makes cannot hold a folder."""
    session = page.context.new_cdp_session(page)
    data = {"items": items, "files": [str(path) for path in paths], "dragOperationsMask": 1}
    for step in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": step, "x": 100, "y": 80, "data": data})


def rectangles(locator):
    return locator.evaluate_all("all => all.map(element => element.getBoundingClientRect().toJSON())")


def shared_area(a, b):
    width = min(a["right"], b["right"]) - max(a["left"], b["left"])
    return max(width, 0) * max(min(a["bottom"], b["bottom"]) - max(a["top"], b["top"]), 0)


def visit(page, client):
    page.goto(str(client.base_url))
    page.locator("#rest").wait_for()


@pytest.fixture(scope="module")
def pets():
    with serving(Detector(PETS)) as client:
        yield client


@pytest.fixture(scope="module")
def tab(browser):
    """Shared, since opening one costs more than most of these tests."""
    with browser.new_page() as tab:
        yield tab


@pytest.fixture(params=[(1280, 800), (390, 844)], ids=["desktop", "phone"])
def page(tab, pets, request):
    errors = []
    tab.on("pageerror", lambda error: errors.append(error))
    tab.set_viewport_size(dict(zip(("width", "height"), request.param, strict=True)))
    visit(tab, pets)
    yield tab
    assert not errors


def test_boxes_lie_on_their_objects_and_names_stay_text(page, pets):
    events = []
    page.on("dialog", lambda dialog: events.append(dialog.message))
    page.on("console", lambda message: events.append(message.text))
    page.on("request", lambda request: str(pets.base_url) in request.url or events.append(request.url))
    visit(page, pets)
    expect(page.get_by_label(MARKUP)).to_be_visible()
    choose(page, upload(), "a.png: 3 objects")
    best, photo = page.locator(".box").first.bounding_box(), page.locator("#photo").bounding_box()
    assert best == pytest.approx(
        {
            "x": photo["x"] + 0.1 * photo["width"],
            "y": photo["y"] + 0.2 * photo["height"],
            "width": 0.4 * photo["width"],
            "height": 0.4 * photo["height"],
        },
        abs=1,
    )
    colour = page.locator(".box").first.evaluate("box => box.style.getPropertyValue('--colour')")
    assert colour == pets.get("/model").json()["colours"][0]
    assert MARKUP in page.inner_text("#boxes")
    assert (events, page.locator("img").count()) == ([], 1)
    page.fill("#threshold", "0.7")  # which float32 rounds down
    assert page.inner_text("#status") == "a.png: 2 objects"
    page.fill("#threshold", "1")
    assert page.inner_text("#status") == "a.png: 0 objects. The best below the threshold is cat 90%"
    assert page.locator(".box").count() == 0


def test_the_best_thresholds_apply_until_the_slider_moves(page):
    choose(page, upload(), "a.png: 3 objects")
    page.get_by_label("Use each class's best threshold").check()
    assert page.locator(".box span").all_text_contents() == ["cat 90%", f"{MARKUP} 60%", "dog 3%"]
    page.fill("#threshold", "0.65")
    assert page.locator(".box span").all_text_contents() == ["cat 90%", "cat 70%"]
    expect(page.locator("#best")).not_to_be_checked()


def test_the_photo_is_shown_as_the_server_decoded_it(page):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    sideways = Image.fromarray(np.rot90(UPRIGHT))
    pillow_heif.from_pillow(sideways).save(heic := io.BytesIO(), exif=exif.tobytes())
    for file in (
        upload() | {"name": "IMG_1.HEIC", "buffer": heic.getvalue()},
        upload("scan.tif"),
        upload("twelve bits.png", Image.fromarray(UPRIGHT.astype(np.uint16) * 16)),
        upload("turned.webp", sideways, exif=exif, lossless=True),
        upload("turned.jpg", sideways, exif=exif),
    ):
        choose(page, file, f"{file['name']}: 3 objects")
        shot = Image.open(io.BytesIO(page.screenshot(clip=page.locator("#photo").bounding_box()))).convert(
            "L"
        )
        assert shot.width / shot.height == pytest.approx(40 / 60, abs=0.01)
        corners = [shot.getpixel((x * shot.width, y * shot.height)) for y in (0.4, 0.95) for x in (0.3, 0.95)]
        assert corners == pytest.approx([255, 0, 0, 0], abs=8), file["name"]


def test_each_failure_gives_its_cause_and_the_same_file_can_be_tried_again(page, tmp_path):
    Image.fromarray(UPRIGHT).save(path := tmp_path / "a.png")
    for failure, cause in (
        (
            lambda route: route.fulfill(status=413, body="<h1>nginx</h1>"),
            "a proxy refused the upload as too large",
        ),
        (lambda route: route.fulfill(status=502, json={"detail": []}), "answered 502 Bad Gateway"),
        (lambda route: route.fulfill(status=500, body="Internal Server Error"), "its log says why"),
        (lambda route: route.fulfill(body="<h1>Sign in</h1>"), "reload the page"),
        (lambda route: route.abort(), "the upload was cut off, although the server answers"),
    ):
        page.route("**/detect?*", failure, times=1)
        choose(page, path, cause)
        assert page.input_value("#file") == ""
    page.get_by_role("button", name="Try again").click()
    expect(page.locator("#status")).to_have_text("a.png: 3 objects")
    expect(page.locator("#retry")).to_be_hidden()


def test_a_refused_upload_names_its_cause_and_its_option(page):
    choose(page, upload() | {"buffer": b"words"}, "a.png: the upload is not an image")
    choose(page, upload() | {"buffer": bytes(200_001)}, "200,000 bytes; frcnn serve --max-megabytes")
    choose(page, upload(image=Image.new("1", (1001, 1001))), "1,000,000 pixels; frcnn serve --max-megapixels")


def test_a_restart_brings_the_new_classes_and_limits(page):
    with serving(Detector(PETS), Limits(queue=4, max_bytes=10, max_pixels=10)) as client:
        visit(page, client)
    page.check("#best")
    choose(page, upload(), "the server cannot be reached")
    with serving(Detector(Scripted(["fox"], [(0, 0.8, (0, 0, 1, 1))])), port=client.base_url.port):
        choose(page, upload(), "a.png: 1 object")
    assert page.inner_text("#boxes") == "fox 80%"
    assert page.locator("#classes label span").all_inner_texts() == ["fox"]
    expect(page.locator("#best")).to_be_hidden()


def test_a_late_failure_leaves_a_newer_result_alone(page):
    held = []
    page.route("**/detect?*", lambda route: held.append(route), times=1)
    with page.expect_request("**/detect?*"):
        choose(page, upload("slow.png"), "Looking at slow.png")
    choose(page, upload("quick.png"), "quick.png: 3 objects")
    held[0].abort()
    page.evaluate("fetch('health').then(answer => answer.json())")  # lets the failure arrive
    assert page.inner_text("#status") == "quick.png: 3 objects"
    expect(page.locator("#retry")).to_be_hidden()


def test_every_dropped_photo_can_be_seen_and_what_is_no_photo_is_named(page, tmp_path):
    paths = [tmp_path / name for name in ("first.png", "second.png", "holiday")]
    for path in paths[:2]:
        Image.fromarray(UPRIGHT).save(path)
    paths[2].mkdir()
    drop(page, paths)
    expect(page.locator("#status")).to_have_text("first.png: 3 objects")
    assert page.inner_text("#position") == "Photo 1 of 3"
    page.click("#next")
    expect(page.locator("#status")).to_have_text("second.png: 3 objects")
    page.click("#next")
    expect(page.locator("#status")).to_contain_text("holiday: this is a folder")
    expect(page.locator("#next")).to_be_disabled()
    paths[1].unlink()
    page.click("#previous")
    expect(page.locator("#status")).to_contain_text("second.png: the browser cannot read it")
    drop(page, items=[{"mimeType": "text/plain", "data": "words"}])
    expect(page.locator("#status")).to_contain_text("That is a link or text")


def test_objects_of_a_hidden_class_are_still_counted(page):
    choose(page, upload(), "a.png: 3 objects")
    page.get_by_label("cat").uncheck()
    expect(page.get_by_label("cat")).to_be_focused()
    assert page.locator(".box").count() == 1
    page.get_by_label(MARKUP).uncheck()
    choose(page, upload("b.png"), "b.png: 3 objects")
    assert page.inner_text("#hidden-count") == "3 objects hidden"
    page.get_by_role("button", name="Show all classes").click()
    assert (page.inner_text("#status"), page.locator(".box").count()) == ("b.png: 3 objects", 3)


def test_of_eighty_classes_those_found_are_on_the_first_screen(page):
    whole = (0, 0, 1, 1)
    with serving(
        Detector(Scripted(EIGHTY, [(41, 0.9, whole), (79, 0.8, whole), (79, 0.7, whole)]))
    ) as client:
        visit(page, client)
        choose(page, upload(), "3 objects")
    rows = page.locator("#classes label:visible")
    assert [text.split() for text in rows.all_inner_texts()] == [["class", "79", "2"], ["class", "41", "1"]]
    assert all(row["bottom"] <= page.viewport_size["height"] for row in rectangles(rows))
    page.get_by_text("78 classes not found").click()
    assert rows.count() == 80
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


def test_captions_bury_neither_each_other_nor_an_object_and_a_crowded_one_can_be_called_up(page):
    corners = np.random.default_rng(0).uniform(0.2, 0.6, (299, 2))
    crowd = [(index % 80, 0.9, (*corner, *corner + 0.2)) for index, corner in enumerate(corners)]
    speck = (7, 0.6, (0.48, 0.48, 0.52, 0.52))
    with serving(Detector(Scripted(EIGHTY, [*crowd, speck]))) as client:
        visit(page, client)
        choose(page, upload(), "300 objects")
    for height in (page.viewport_size["height"], 500):
        page.set_viewport_size(page.viewport_size | {"height": height})
        page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
        captions, (photo,) = rectangles(page.locator(".box span:visible")), rectangles(page.locator("#photo"))
        assert len(captions) >= 3
        assert max(shared_area(a, b) for a, b in combinations(captions, 2)) < 3  # pixels, from rounding
        for box in rectangles(page.locator(".box")):
            assert sum(shared_area(box, caption) for caption in captions) < 0.26 * shared_area(box, box)
        for caption in captions:
            assert min(caption[side] - photo[side] for side in ("left", "top")) > -0.1
            assert max(caption[side] - photo[side] for side in ("right", "bottom")) < 0.1
    expect(page.locator("#crowding")).to_be_visible()
    expect(page.get_by_text("class 7 60%")).to_be_hidden()
    page.locator("#stage").click()
    expect(page.get_by_text("class 7 60%")).to_be_visible()
    page.mouse.move(0, 0)
    page.locator(".box").nth(-2).focus()
    page.keyboard.press("Tab")
    expect(page.get_by_text("class 7 60%")).to_be_visible()
