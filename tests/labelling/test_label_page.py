"""The labelling page in a browser."""

import io
import json
import re
from contextlib import contextmanager

import pytest
from PIL import ExifTags, Image
from playwright.sync_api import expect

from firefox import wait_for
from labelling_page import CAT, DOG, FAINT, WIDTH, labels_in, opened, served, write_photos


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@contextmanager
def address_of(photos, out, port=0, **options):
    """The model has looked at the photos by then, and does nothing more."""
    with opened(photos, out, **options) as assistant, served(assistant, port) as client:
        if not (out / "images").exists():
            assistant.work()
        yield str(client.base_url)


@pytest.fixture
def address(tmp_path, out):
    with address_of(write_photos(tmp_path / "photos"), out, classes=["cat", "dog"]) as address:
        yield address


def visit(page, address, boxes=2):
    page.goto(address)
    expect(page.locator("#name")).not_to_be_empty()
    expect(page.locator(".box")).to_have_count(boxes)
    return page.locator("#name").text_content()


def at(page, x, y, width=WIDTH):
    """Where a point of the photo is on the screen."""
    frame = page.locator("#editor img").bounding_box()
    return frame["x"] + x * frame["width"] / width, frame["y"] + y * frame["width"] / width


def drag(page, x1, y1, x2, y2, width=WIDTH):
    page.mouse.move(*at(page, x1, y1, width))
    page.mouse.down()
    page.mouse.move(*at(page, x2, y2, width), steps=2)
    page.mouse.up()


def confirm(page, count=1):
    page.keyboard.press("Enter")
    expect(page.locator("#count")).to_contain_text(f"{count} of")


def test_a_mouse_draws_moves_resizes_renames_deletes_and_undoes(page, address, out):
    name = visit(page, address)
    drag(page, 70, 60, 90, 90)
    page.keyboard.press("2")
    page.mouse.click(*at(page, 80, 75))
    drag(page, 80, 75, 70, 80)
    drag(page, 80, 95, 90, 300)  # past the photo's edge
    page.mouse.click(*at(page, 40, 30), button="right")
    page.mouse.click(*at(page, 130, 50))
    page.keyboard.press("Delete")
    page.keyboard.press("Control+z")
    page.keyboard.press("Control+z")
    page.keyboard.press("Control+y")
    page.mouse.click(*at(page, 180, 75))
    expect(page.locator(".box")).to_have_count(3)
    expect(page.locator("#saved")).to_have_text("Saved")
    assert not (out / "images").exists()
    confirm(page)
    assert labels_in(out) == {name: [("dog", *DOG), ("dog", 60, 65, 90, 100), ("cat", *FAINT)]}
    expect(page.locator("#name")).not_to_have_text(name)

    page.keyboard.press("a")  # back, where a change needs no second confirmation
    expect(page.locator("#state")).to_have_text("Confirmed")
    page.keyboard.press("c")
    expect(page.locator("#saved")).to_have_text("Saved")
    assert labels_in(out) == {name: []}
    for key in "da":  # away and back, after which the slip can still be undone
        shown = page.locator("#name").text_content()
        page.keyboard.press(key)
        expect(page.locator("#name")).not_to_have_text(shown)
    page.keyboard.press("Control+z")
    expect(page.locator("#saved")).to_have_text("Saved")
    assert len(labels_in(out)[name]) == 3


def test_several_typed_classes_press_no_keys_and_a_click_on_nothing_is_answered(page, address, out):
    name = visit(page, address)
    page.mouse.click(*at(page, 80, 90))
    expect(page.locator("#toast")).to_contain_text("sees no object there")
    page.keyboard.type("npeach\ncoconut, date\n")
    expect(page.locator(".choose span")).to_have_text(["cat", "dog", "peach", "coconut", "date"])
    expect(page.locator(".box")).to_have_count(2)
    expect(page.locator("#name")).to_have_text(name)
    assert not (out / "images").exists()


def test_a_phone_on_its_side_gives_the_photo_most_of_its_height(browser, address):
    with browser.new_page(viewport={"width": 667, "height": 375}) as page:
        visit(page, address)
        assert page.locator("#editor").bounding_box()["height"] > 300
        expect(page.locator("#confirm")).to_be_in_viewport(ratio=1)


def test_a_box_lands_where_it_is_drawn_on_a_zoomed_photo(page, address, out):
    name = visit(page, address)
    width = page.locator("#editor img").bounding_box()["width"]
    page.mouse.move(*at(page, 80, 70))
    page.mouse.wheel(0, -150)
    page.keyboard.press("+")
    page.keyboard.press("ArrowLeft")
    assert page.locator("#editor img").bounding_box()["width"] > 1.4 * width
    drag(page, 70, 55, 90, 65)
    drag(page, 80, 60, 95, 68)  # from inside the last, which does not move
    confirm(page)
    assert labels_in(out)[name][2:] == [("cat", 70, 55, 90, 65), ("cat", 80, 60, 95, 68)]


def test_an_outline_and_a_rotated_box_move_with_their_boxes(page, tmp_path, out):
    photos = write_photos(tmp_path / "photos", 1)
    triangle, diamond = [[10, 10], [50, 10], [10, 50]], [[120, 10], [140, 30], [120, 50], [100, 30]]
    shapes = [
        {"label": "cat", "points": points, "shape_type": kind}
        for points, kind in ((triangle, "polygon"), (diamond, "rotation"))
    ]
    (photos / "0.json").write_text(json.dumps({"shapes": shapes, "imagePath": "0.jpg"}))
    with address_of(photos, out) as address:
        visit(page, address)
        for x in (30, 120):
            page.mouse.click(*at(page, x, 30))
            drag(page, x, 30, x + 20, 60)
        confirm(page)
    for shape, saved in zip(shapes, json.loads((out / "images/0.json").read_text())["shapes"], strict=True):
        assert saved["shape_type"] == shape["shape_type"]
        assert saved["points"] == [pytest.approx([x + 20, y + 30], abs=0.3) for x, y in shape["points"]]


def test_keys_alone_name_the_first_suggestions_and_finish_the_folder(page, tmp_path, out):
    markup = "<b>ü</b>"
    with address_of(write_photos(tmp_path / "photos", 1), out) as address:
        visit(page, address)
        page.keyboard.press("Enter")
        expect(page.locator("#toast")).to_contain_text("Choose a class for the 2 boxes")
        page.keyboard.type(f"{markup}\n")
        expect(page.locator(".choose span")).to_have_text(markup)
        expect(page.locator(".box text")).to_have_text([markup] * 2)
        for key in ("Escape", "Tab", "Delete", "b", "ArrowRight", "Shift+ArrowDown"):
            page.keyboard.press(key)
        confirm(page)
        expect(page.locator("#done")).to_contain_text(f"frcnn train {out}")
    kept, (_, x1, y1, x2, y2) = labels_in(out)["0.jpg"]
    assert kept == (markup, *DOG)
    assert x1 + x2 > WIDTH
    assert y2 - y1 > x2 - x1


def test_a_held_key_confirms_one_photo_and_none_is_confirmed_before_the_model_has_looked(page, tmp_path, out):
    with (
        opened(write_photos(tmp_path / "photos"), out, classes=["dog"]) as assistant,
        served(assistant) as client,
    ):
        visit(page, str(client.base_url), boxes=0)
        page.keyboard.press("Enter")
        expect(page.locator("#toast")).to_contain_text("still looking")
        assistant.work()
        expect(page.locator(".box")).to_have_count(1)
        first = page.locator("#name").text_content()
        page.keyboard.down("Enter")
        expect(page.locator("#name")).not_to_have_text(first)
        page.keyboard.down("Enter")
        page.keyboard.press("g")
        expect(page.locator("#cards .pill:visible")).to_have_text(["✓ 1 box"])


def test_two_tabs_get_different_photos_and_neither_overwrites_the_other_unasked(browser, address, out):
    with browser.new_context() as context:
        first, second = context.new_page(), context.new_page()
        name = visit(first, address)
        assert visit(second, address) != name
        second.keyboard.press("g")
        second.locator("#cards button", has_text=name).click()
        expect(second.locator("#name")).to_have_text(name)
        confirm(first)
        second.keyboard.press("c")
        expect(second.locator("#conflict figcaption span")).to_have_text(["2 boxes, confirmed", "0 boxes"])
        second.get_by_role("button", name="Take the other tab's").click()
        expect(second.locator(".box")).to_have_count(2)
        assert len(labels_in(out)[name]) == 2

        first.keyboard.press("a")
        expect(first.locator("#name")).to_have_text(name)
        second.keyboard.press("c")
        expect(second.locator("#saved")).to_have_text("Saved")
        drag(first, 70, 60, 90, 90)
        first.get_by_role("button", name="Keep this tab's").click()
        expect(first.locator("#saved")).to_have_text("Saved")
        assert len(labels_in(out)[name]) == 3


def test_boxes_drawn_while_the_server_is_down_are_saved_after_a_restart(browser, tmp_path, out):
    photos = write_photos(tmp_path / "photos")
    with browser.new_context() as context:
        kept, closed = context.new_page(), context.new_page()
        with address_of(photos, out, classes=["cat", "dog"]) as address:
            names = [visit(tab, address) for tab in (kept, closed)]
        for tab in (kept, closed):
            drag(tab, 70, 60, 90, 90)
            expect(tab.locator("#problem")).to_contain_text("Not saved yet")
        closed.close()
        with address_of(photos, out, port=int(re.findall(r"\d+", address)[-1])):
            expect(kept.locator("#saved")).to_have_text("Saved")
            expect(kept.locator("#problem")).to_be_hidden()
            confirm(kept)
            reopened = context.new_page()
            assert visit(reopened, address, boxes=3) == names[1]
            expect(reopened.locator("#saved")).to_have_text("Saved")
            confirm(reopened, 2)
    assert [labels[2] for labels in labels_in(out).values()] == [("cat", 70, 60, 90, 90)] * 2


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_a_turned_photo_is_labelled_upright(suffix, page, tmp_path, out):
    stored = Image.new("RGB", (200, 100))
    stored.paste("red", (0, 0, 40, 20))  # which a quarter turn clockwise takes to the top right
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    (tmp_path / "photos").mkdir()
    stored.save(tmp_path / f"photos/a{suffix}", exif=exif)
    with address_of(tmp_path / "photos", out, classes=["cat", "dog"]) as address:
        visit(page, address)
        page.keyboard.press("c")
        red, green, _ = (
            Image.open(io.BytesIO(page.screenshot())).convert("RGB").getpixel(at(page, 90, 20, 100))
        )
        assert red > 200 > 50 > green
        drag(page, 80, 1, 99, 40, width=100)
        confirm(page)
    assert list(labels_in(out).values()) == [[("cat", 80, 1, 99, 40)]]


def test_fingers_label_on_a_phone(browser, address, out):
    phone = {"viewport": {"width": 360, "height": 640}, "has_touch": True, "is_mobile": True}
    with browser.new_page(**phone) as page:
        name = visit(page, address)
        touches = page.context.new_cdp_session(page)

        def swipe(starts, ends):
            for kind, points in (("touchStart", starts), ("touchMove", ends), ("touchEnd", [])):
                fingers = [{"x": x, "y": y, "id": number} for number, (x, y) in enumerate(points)]
                touches.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": fingers})

        for control in page.locator("header button, footer button, #tools button:visible, .choose").all():
            expect(control).to_be_in_viewport(ratio=1)
        width = page.locator("#editor img").bounding_box()["width"]
        swipe([at(page, 60, 70), at(page, 100, 70)], [at(page, 40, 70), at(page, 120, 70)])
        wait_for(
            lambda: page.locator("#editor img").bounding_box()["width"] == pytest.approx(2 * width, abs=2), 5
        )
        swipe([at(page, 60, 60)], [at(page, 90, 90)])
        page.get_by_role("button", name="2 dog").tap()
        page.touchscreen.tap(*at(page, 50, 30))
        page.tap("#delete")
        page.tap("#confirm")
        expect(page.locator("#count")).to_contain_text("1 of")
    assert labels_in(out) == {name: [("dog", *DOG), ("dog", 60, 60, 90, 90)]}


def test_a_click_confirms_in_both_browsers(each_browser, address, out):
    page = each_browser
    page.goto(address)
    wait_for(lambda: page.evaluate("document.querySelectorAll('.box').length") == 2)
    button = page.evaluate("document.querySelector('#confirm').getBoundingClientRect().toJSON()")
    page.mouse.click(button["x"] + 9, button["y"] + 9)
    wait_for(lambda: list(out.glob("images/[!.]*.json")))
    page.goto("about:blank")
    assert list(labels_in(out).values()) == [[("cat", *CAT), ("dog", *DOG)]]
