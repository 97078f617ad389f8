"""The report and the comparison, as a browser shows them."""

import numpy as np
import pytest

import frcnn
from layouts import write_coco
from scenes import few_resamples, random_detections, random_truth, write_results, write_truth

LONG_NAME = "a_class_whose_name_goes_on_and_on_without_any_space_to_break_it_at"
LONG_FILE = "site_north_gate_camera_2024-05-17T09-41-07_frame_000123_export_final.jpg"


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    """A folder of pages. Loading one is slow, so each test checks several things."""
    folder, rng = tmp_path_factory.mktemp("pages"), np.random.default_rng(0)

    # Three classes. Each image has its objects in the same places, and only the last file is missing.
    names, files = (
        ["ペンギン", "starfish", LONG_NAME],
        ["cam1/0001.jpg", "cam2/0001.jpg", LONG_FILE, "gone.jpg"],
    )
    truth = [{"boxes": [[0, 0, 30, 30], [50, 0, 80, 30], [0, 40, 30, 70]], "labels": [0, 1, 2]}] * 4
    data = write_truth(folder / "few/labels.json", truth, names, files, with_images=True)
    (folder / "few/gone.jpg").unlink()
    boxes = [[0, 0, 30, 18.5], [50, 0, 80, 18.5], [50, 0, 80, 30], [0, 40, 30, 58.5], [60, 50, 90, 70]]
    found = [{"boxes": boxes, "labels": [0, 1, 0, 2, 1], "scores": [0.6789, 0.9, 0.8, 0.95, 0.1]}] * 4
    frcnn.evaluate(
        data, write_results(folder / "v1.json", found), max_detections=50, report=folder / "few.html"
    )
    frcnn.evaluate(data, write_results(folder / "none.json", []), report=folder / "none.html")

    truth = random_truth(rng, 80, images=120)
    data = write_truth(folder / "many/labels.json", truth, [LONG_NAME, *(f"kind {n}" for n in range(1, 80))])
    loose, tight = (
        write_results(folder / name, random_detections(rng, truth, 80, jitter))
        for name, jitter in (("loose.json", 12), ("tight.json", 1))
    )
    with few_resamples:
        frcnn.evaluate(data, loose, protocol="inat", report=folder / "many.html")
        frcnn.compare(data, {"old": loose, "new": tight}, iou=0.75, report=folder / "compared.html")
    return folder


def table(page, selector):
    return page.locator(f"{selector} tbody tr").evaluate_all(
        "rows => rows.map(row => [...row.cells].map(cell => cell.innerText.trim()))"
    )


def assert_nothing_is_cut(page):
    """Only a table's own frame may hold more than it shows."""
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
    cut = """all => all.filter(part => part.clientWidth && part.scrollWidth > part.clientWidth + 1)
        .map(part => part.outerHTML.slice(0, 80))"""
    assert page.locator("section, p, th, td, dd, small, figcaption").evaluate_all(cut) == []


def assert_the_last_figure_shows_with_its_name_and_header(page, selector):
    covered = """table => {
        const row = [...table.rows].at(-1), last = [...row.cells].findLast(cell => cell.offsetWidth);
        last.scrollIntoView({block: "end", inline: "end"});
        return [last, row.cells[0], table.rows[0].cells[last.cellIndex]].filter(cell => {
            const box = cell.getBoundingClientRect();
            return !cell.contains(document.elementFromPoint(box.left + 3, (box.top + box.bottom) / 2));
        }).map(cell => cell.outerHTML);
    }"""
    assert page.locator(selector).bounding_box()["height"] > page.viewport_size["height"]
    assert page.locator(selector).evaluate(covered) == []


def test_a_report_of_three_classes(sized_page, pages):
    page = sized_page
    page.goto((pages / "few.html").as_uri())
    assert_nothing_is_cut(page)
    for fact in ("v1.json", "labels.json", "4 images", "--protocol coco", "--max-detections 50"):
        assert fact in page.inner_text("#inputs")

    # To the nearest three digits the threshold would be 0.679, which keeps none of the penguins.
    assert table(page, "#class-scores")[0][:1] + table(page, "#class-scores")[0][5:9] == [
        "ペンギン", "0.678", "0.500", "1.000", "0.667"
    ]  # fmt: skip
    assert page.inner_text("#overall b") == "0.678"

    # Every box has an IoU of 0.62, and passes three thresholds of ten. AP50 is (0.5 + 1 + 1) / 3.
    assert page.inner_text("#headline strong") == "0.250"
    assert page.locator("#errors .cost").all_inner_texts() == ["0.583", "0.167", *["0.000"] * 3]
    assert "detections of every score" in page.inner_text("#errors .note")
    counts = page.locator("#errors [data-kind=background] .count")
    assert counts.evaluate_all("all => all.map(cell => [cell.dataset.title, cell.innerText])") == [
        ["Count at 0.678", "0"],
        ["Count at any score", "4"],
    ]
    assert "--set input.long_side" in page.inner_text("#errors [data-kind='loose box']")
    page.click("#errors a >> nth=0")
    assert page.locator(":target ~ .gallery").first.locator("img").count() == 6

    # The starfish were found too, and the penguins on them are still confusions.
    assert page.inner_text("#errors [data-kind='wrong class'] .count") == "4"
    assert table(page, "#matrix")[1] == ["starfish", "4", "4", "", ""]
    captions = page.locator(".gallery[data-kind='wrong class'] figure").all_inner_texts()
    for caption, file in zip(
        captions, ("cam1/0001.jpg", "cam2/0001.jpg", LONG_FILE, "gone.jpg"), strict=True
    ):
        assert f"ペンギン 0.8, labelled starfish\n{file}\n" in caption
    assert ["gone.jpg does not exist" in caption for caption in captions] == [False, False, False, True]

    first_and_last = """name => [0, name.innerText.length - 1].map(place => {
        const letter = new Range();
        letter.setStart(name.firstChild, place);
        letter.setEnd(name.firstChild, place + 1);
        return letter.getBoundingClientRect().top;
    })"""
    first, last = page.locator("#matrix thead span").first.evaluate(first_and_last)
    assert first < last


def test_a_report_of_eighty_classes(sized_page, pages):
    page = sized_page
    page.goto((pages / "many.html").as_uri())
    assert_nothing_is_cut(page)
    figures = [float(row[2]) for row in table(page, "#class-scores")]
    assert len(figures) > 70
    assert figures == sorted(figures)
    assert_the_last_figure_shows_with_its_name_and_header(page, "#class-scores")
    assert_the_last_figure_shows_with_its_name_and_header(page, "#class-errors")

    confused = table(page, "#confused")
    assert sum(int(row[-1]) for row in confused) == int(
        page.inner_text("#errors [data-kind='wrong class'] .count")
    )
    assert [row for row in confused if row[0] == row[1]] == []
    green = page.locator("#confusion td[style*='0 140 90']")
    assert set(green.evaluate_all("all => all.map(cell => cell.cellIndex)")) == {1}
    assert page.inner_text("#class-errors thead th >> nth=1") == "Right"

    assert sorted(row[0] for row in table(page, "#superclass-scores")) == [f"group {n}" for n in range(4)]
    assert [row[0] for row in table(page, "#relabelled-scores")] == ["superclass", "one class"]


def test_a_report_of_no_detections_recommends_nothing(sized_page, pages):
    sized_page.goto((pages / "none.html").as_uri())
    assert_nothing_is_cut(sized_page)
    assert "none.json has no detections" in sized_page.inner_text("#notices")
    for advice in ("At a score", "long_side", "--threshold 1"):
        assert advice not in sized_page.inner_text("body")
    assert {row[5] for row in table(sized_page, "#class-scores")} == {"\N{EN DASH}"}


def test_a_report_names_the_model_and_the_classes_that_it_lacks(sized_page, run, tmp_path):
    model = frcnn.load(run, device="cpu", precision="float32", settings={"head.nms_iou": 0.6})
    names = [model.classes[0], "cat", "dog"]
    write_coco(tmp_path / "data/val", {"a": [(name, 10, 10, 40, 40) for name in names]})
    frcnn.evaluate(tmp_path / "data", model, report=tmp_path / "report.html")
    sized_page.goto((tmp_path / "report.html").as_uri())
    assert_nothing_is_cut(sized_page)
    for fact in (str(run), "--set head.nms_iou=0.6", "the val split"):
        assert fact in sized_page.inner_text("#inputs")
    assert "lacks 2 of the 3 classes that these images hold (cat, dog)" in sized_page.inner_text("#notices")
    assert "--class-map" in sized_page.inner_text("#notices")


def test_classes_that_are_never_detected_come_last_and_their_share_of_the_gap_is_given(page, tmp_path):
    truth = {"boxes": [[0, 0, 9, 9]] * 4, "labels": ["ant", "bee", "cat", "dog"]}
    found = {"boxes": [[0, 0, 9, 9]], "labels": ["cat"], "scores": [0.9]}
    frcnn.evaluate_arrays([truth], [found], report=tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    assert table(page, "#class-scores")[0][0] == "cat"
    assert "0.750 is due to the 3 classes that are never detected" in page.inner_text("#errors")


def test_a_comparison_of_eighty_classes(sized_page, pages):
    page = sized_page
    page.goto((pages / "compared.html").as_uri())
    assert_nothing_is_cut(page)
    assert page.title() == "old and new on labels.json"
    name, before, after, difference, _, verdict, _ = table(page, "#figures-B")[0]
    assert (name, verdict) == ("AP", "better")
    assert float(difference) == pytest.approx(float(after) - float(before), abs=0.0011)
    differences = [float(row[3]) for row in table(page, "#classes-B")]
    assert differences == sorted(differences)
    assert_the_last_figure_shows_with_its_name_and_header(page, "#classes-B")
    assert page.locator("#figures-B").evaluate("table => table.offsetWidth <= table.parentNode.clientWidth")
    for kind in ("found by A", "found by B", "false in A", "false in B"):
        assert page.locator(f".gallery[data-kind='{kind}'] figure").count() == 12


def test_the_page_opens_by_itself_and_shows_names_as_text(page, tmp_path):
    name, stem = (
        '</svg><script>document.title="run"</script>{{ 7 * 7 }}',
        "a'<img src=x onerror=alert(1)>&amp;",
    )
    write_coco(
        tmp_path / "data", {stem: [(name, 10, 10, 40, 40), (name, 50, 50, 90, 70), ("dog", 60, 5, 80, 25)]}
    )
    boxes = np.array([[10, 10, 40, 40], [60, 5, 80, 25]])
    found = frcnn.Detections(boxes, np.array([0.9, 0.8]), np.array([0, 0]), (name,), 100, 80)
    frcnn.evaluate(tmp_path / "data", [found], protocol="voc2010", report=tmp_path / "report.html")
    events = []
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    page.goto((tmp_path / "report.html").as_uri())
    assert events == [page.url]
    assert page.inner_text("#headline strong") == "0.250"
    assert page.locator("script").count() == 0
    for section in ("curves", "classes", "confusion", "false-positives", "misses"):
        assert name in page.inner_text(f"#{section}")
    assert f"{stem}.jpg" in page.inner_text("#misses")
    assert page.locator("#errors tr").count() == 1 + 5
    curves = page.locator("#curves svg > polyline").all()
    assert [curve.bounding_box()["width"] > 200 for curve in curves] == [True] * 2
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 3
