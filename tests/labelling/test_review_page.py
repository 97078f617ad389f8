"""The review page in a browser, opened from a file."""

import math
import re

import pytest
from playwright.sync_api import expect

import frcnn
from frcnn.data.cleaning import clean
from frcnn.labelling import page as review_page
from frcnn.labelling.suspects import Kind, Suspect
from painted import FAULTY, FORMULA, MARKUP, PAINTED, SOUND, labels_of, perfect_detector, write_painted


@pytest.fixture(scope="module")
def reviewed(tmp_path_factory):
    root = tmp_path_factory.mktemp("reviewed")
    frcnn.review_dataset(write_painted(root / "data"), root / "review", model=perfect_detector())
    return root


def test_from_a_suspect_to_a_mended_dataset(sized_page, reviewed, cli, tmp_path):
    page, cards = sized_page, sized_page.locator("article")
    page.goto((reviewed / "review/index.html").as_uri())
    expect(cards).to_have_count(5)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    page.select_option("#class", MARKUP)
    expect(cards).to_have_count(2)
    page.select_option("#kind", "wrong class")
    expect(cards.locator(".mend")).to_have_text([f"Change {MARKUP} to {FORMULA}."])
    cards.get_by_role("button", name="Accept").click()

    page.reload()
    page.select_option("#kind", "")
    page.select_option("#class", "")
    page.select_option("#state", "")
    expect(cards).to_have_count(4)
    page.focus("#state")  # as it is after a choice, where A would pick "All"
    page.keyboard.type("aaaaa")
    expect(cards).to_have_count(4)
    cards.filter(has_text="box on nothing").get_by_role("button", name="Reject").click()
    expect(page.locator("#tally")).to_have_text("4 accepted, 1 rejected, 0 left")
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(saved := tmp_path / download.value.suggested_filename)

    done = cli(
        "data", "convert", reviewed / "data", "--to", "coco", "--out", tmp_path / "mended", "--apply", saved
    )
    assert "Applied 4 of 4" in done.err
    expected = [sorted(PAINTED)] * (len(FAULTY | SOUND) - 1) + [sorted(FAULTY["val/added"])]
    assert sorted(labels_of(frcnn.read_dataset(tmp_path / "mended"))) == sorted(expected)


def test_a_mend_is_corrected_on_its_card_and_a_duplicate_shows_both_boxes(page, reviewed, tmp_path):
    page.goto((reviewed / "review/index.html").as_uri())
    cards = page.locator("article")
    expect(cards.filter(has_text="duplicate").locator("rect.label, rect.twin")).to_have_count(2)
    cards.filter(has_text="missing label").get_by_role("button", name="Edit").click()
    box = page.locator("#editor .edge").bounding_box()
    right, middle = box["x"] + box["width"], box["y"] + box["height"] / 2
    page.mouse.move(right, middle)
    page.mouse.down()
    page.mouse.move(right + box["width"] / 2, middle)
    page.mouse.up()
    page.select_option("#new-class", FORMULA)
    page.get_by_role("button", name="Accept as edited").click()
    expect(page.locator("#tally")).to_contain_text("1 accepted")
    page.reload()
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(saved := tmp_path / "decisions.csv")
    mended = frcnn.mend_dataset(reviewed / "data", saved)
    (added,) = [list(image)[-1] for image in mended if image.path.stem == "missing"]
    assert (added.name, added.box) == (FORMULA, pytest.approx((5, 5, 35, 35), abs=0.3))


def test_many_suspects_come_a_part_at_a_time_and_a_limit_is_stated(page, reviewed, tmp_path, monkeypatch):
    monkeypatch.setattr(review_page, "MAX_CARDS", 100)
    dataset = clean(frcnn.read_dataset(reviewed / "data"))[0]
    suspects = [
        Suspect(dataset.samples[0].path, Kind.MISSING, 0.5, "cat", (n / 2, 0, 99, 9)) for n in range(130)
    ]
    review_page.write_page(tmp_path / "index.html", suspects, dataset, "", [], math.inf)
    page.goto((tmp_path / "index.html").as_uri())
    expect(page.locator(".caveat")).to_contain_text("room for the likeliest 100 of the 130")
    expect(page.locator("article")).to_have_count(60)
    page.click("#more")
    expect(page.locator("article")).to_have_count(100)
    expect(page.locator("#more")).to_be_hidden()
    with page.expect_popup() as whole_image:
        page.locator("article a").first.click()
    assert whole_image.value.url == dataset.samples[0].path.as_uri()


@pytest.fixture(scope="module")
def long_review(reviewed):
    """The address of a page with 130 cards."""
    dataset = clean(frcnn.read_dataset(reviewed / "data"))[0]
    suspects = [
        Suspect(dataset.samples[0].path, Kind.MISSING, 0.5, "cat", (n / 2, 0, 99, 9)) for n in range(130)
    ]
    review_page.write_page(reviewed / "long.html", suspects, dataset, "", [], math.inf)
    return (reviewed / "long.html").as_uri()


def decisions(page):
    """Those on the page, by rank."""
    states = page.locator("article").evaluate_all("cards => cards.map(card => card.dataset.decision)")
    return {rank: state for rank, state in enumerate(states) if state}


def click(page, rank, decision):
    page.locator(f'article[data-rank="{rank}"] button[value="{decision}"]').click()


def test_two_tabs_share_their_decisions(browser, long_review):
    with browser.new_context() as context:
        first, second = context.new_page(), context.new_page()
        first.goto(long_review)
        second.goto(long_review)
        click(first, 0, "accept")
        click(first, 1, "accept")
        click(second, 2, "reject")
        for tab in (second, first):
            expect(tab.locator("#tally")).to_have_text("2 accepted, 1 rejected, 127 left")
        with second.expect_download() as download:
            second.click("#save")
        assert re.findall("accept|reject", download.value.path().read_text()) == [
            "accept",
            "accept",
            "reject",
        ]
        first.reload()
        assert decisions(first) == {0: "accept", 1: "accept", 2: "reject"}


def test_keys_go_on_from_a_click_and_never_change_a_decision(page, long_review):
    page.goto(long_review)
    click(page, 2, "accept")
    click(page, 0, "accept")
    page.keyboard.type("rr")
    assert decisions(page) == {0: "accept", 1: "reject", 2: "accept", 3: "reject"}
    page.locator("article > svg").first.click()
    page.keyboard.type("r")
    assert decisions(page) == {0: "accept", 1: "reject", 2: "accept", 3: "reject"}


def test_a_held_key_decides_one_card(page, long_review):
    page.goto(long_review)
    page.keyboard.press("a")
    for _ in range(5):
        page.keyboard.down("a")
    assert decisions(page) == {0: "accept"}


def test_keys_decide_only_a_card_that_is_in_view(sized_page, long_review):
    page = sized_page
    page.goto(long_review)
    page.keyboard.press("a")
    page.evaluate("scrollTo(0, 2000)")
    page.keyboard.press("a")
    assert decisions(page) == {}
    page.keyboard.press("r")
    [rank] = decisions(page)
    assert rank > 5
    expect(page.locator("article").nth(rank)).to_be_in_viewport()


def test_keys_go_on_after_the_first_sixty_cards(page, long_review):
    page.goto(long_review)
    page.locator('button[value="accept"]').evaluate_all(
        "buttons => buttons.forEach(button => button.click())"
    )
    page.reload()
    page.keyboard.type("rr")
    assert decisions(page) == dict.fromkeys(range(60), "accept") | {60: "reject"}


def test_decisions_are_kept_in_the_page_where_the_browser_stores_nothing(page, long_review):
    page.add_init_script("Object.defineProperty(window, 'localStorage', { get() { throw new Error(); } })")
    page.goto(long_review)
    page.keyboard.type("aar")
    assert decisions(page) == {0: "accept", 1: "reject"}


def choose(page, select, value):
    chosen = f"Object.assign(document.getElementById('{select}'), {{value: '{value}'}})"
    page.evaluate(f"{chosen}.dispatchEvent(new Event('change'))")


def test_a_new_filter_starts_at_its_first_card(each_browser, long_review):
    page = each_browser
    page.goto(long_review)
    page.evaluate("scrollTo(0, 2000)")
    choose(page, "class", "cat")
    card, bar = (
        page.evaluate(f"document.querySelector('{part}').getBoundingClientRect().toJSON()")
        for part in ("article", "nav")
    )
    assert (bar["top"], card["top"] - bar["bottom"]) == pytest.approx((0, 12), abs=2)


@pytest.mark.parametrize("is_kept_in_memory", [True, False])
def test_the_filter_and_the_cards_agree_after_back(each_browser, is_kept_in_memory, reviewed, long_review):
    page = each_browser
    page.goto((reviewed / "review/index.html").as_uri())
    if not is_kept_in_memory:
        page.evaluate("addEventListener('unload', () => {})")
    choose(page, "kind", "wrong class")
    page.goto(long_review)
    page.go_back()
    assert page.evaluate("document.querySelector('#kind').value") == "wrong class"
    assert page.evaluate("[...document.querySelectorAll('h2 .kind')].map(k => k.textContent)") == [
        "wrong class"
    ]
