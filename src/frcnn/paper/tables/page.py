"""A study's results as Markdown, beside the published figures."""

from collections.abc import Iterable, Iterator, Sequence

from frcnn.config.two_stage_spec import TwoStageSpec
from frcnn.paper.presets import VGG16
from frcnn.paper.recall import plot_recall
from frcnn.paper.tables.lineage import lineage_of
from frcnn.paper.tables.plot import plot_lineage
from frcnn.paper.tables.rows import EDGE_BOXES, SELECTIVE_SEARCH, TIMES, tables_for
from frcnn.paper.tables.study import Study
from frcnn.utils.console import log

PLOT_NAME = "recall.png"
LINEAGE_PLOT_NAME = "lineage.png"


def heading(study: Study) -> str:
    return (
        f"# The paper's tables\n\n`{study.preset_name}` on {len(study.train):,} training and "
        f"{len(study.test):,} test images, on {study.runtime}. Epochs in each step: {study.epochs}.\n"
        "Scores are mAP in percent, by the `voc2007` protocol.\n"
    )


def sections(study: Study, wanted: Iterable[str]) -> Iterator[str]:
    """The page, a table at a time, each measured when it is asked for."""
    tables = tables_for(study.preset.model)
    for name in wanted:
        if name == "V":
            times = {f"Here, {key}": steps for key, steps in study.times().items()}
            times |= {f"The paper, {key}": list(steps) for key, steps in TIMES.items()}
            header = ["System", "Convolutions", "Proposals", "Regions", "Total"]
            rows = [[key, *(f"{value:,.0f}" for value in steps)] for key, steps in times.items()]
            yield _table("Table V. Milliseconds an image (the paper: a K40 GPU)", header, rows)
        elif name == "lineage":
            yield _lineage(study)
        elif name == "recall":
            methods = {"RPN": "rpn", "Selective Search": SELECTIVE_SEARCH}
            methods |= {"EdgeBoxes": EDGE_BOXES} if study.edge_model else {}
            plot_recall(
                {key: study.recalls(method) for key, method in methods.items()}, study.out / PLOT_NAME
            )
            yield f"## Figure 4. Recall against IoU\n\n![Recall against IoU]({PLOT_NAME})\n"
        else:
            title, plan = tables[name]
            if any(row.detector.proposals for row in plan):
                _warn_of_easy_background(study.preset.model.two_stage)
            rows = [
                [
                    row.label,
                    f"{study.mean_ap(row):.1f}" if study.can_measure(row) else "not measured",
                    "" if row.published is None else f"{row.published:.1f}",
                ]
                for row in plan
            ]
            yield _table(
                f"Table {name}. {title}" if name.isupper() else title, ["Row", "Here", "The paper"], rows
            )


def _warn_of_easy_background(head: TwoStageSpec) -> None:
    """Most boxes of Selective Search touch no object, while those of an RPN crowd around the objects."""
    paper = VGG16.two_stage
    if not head.roi_sampler.matcher.min_negative_iou or head.nms_iou > paper.nms_iou:
        log.warning(
            "without the paper's RoI sampler and NMS, a head that learns from Selective Search does badly on "
            "an RPN's proposals; docs/paper.md has the settings"
        )


def _lineage(study: Study) -> str:
    relatives = lineage_of(study.preset.model, study.changes)
    searching_as_published = TIMES["VGG-16, Selective Search"][1]
    rows = []
    here = {}
    published = {}
    for relative in relatives:
        row = relative.row
        their_time = relative.published_milliseconds
        assert row.published is not None
        score = study.mean_ap(row)
        time = study.milliseconds(row.detector)
        searches = bool(row.detector.proposals)
        searching = study.searching_milliseconds() if searches else 0
        here[row.label] = time + searching, score
        if their_time:
            published[row.label] = their_time + searches * searching_as_published, row.published
        rows.append(
            [
                row.label,
                f"{score:.1f}",
                _time(time, searching),
                f"{row.published:.1f}",
                _time(their_time, searches * searching_as_published) if their_time else "",
                relative.published_on,
            ]
        )
    plot_lineage({"Here": here, "As published, on VGG-16": published}, study.out / LINEAGE_PLOT_NAME)
    header = [
        "Detector",
        "mAP",
        "Milliseconds",
        "Published mAP",
        "Published milliseconds",
        "Trained and timed on",
    ]
    return (
        f"{_table('The lineage', header, rows)}\nA second time is that of Selective Search.\n\n"
        f"![mAP against milliseconds]({LINEAGE_PLOT_NAME})\n"
    )


def _time(network: float, searching: float) -> str:
    return f"{network:,.0f} + {searching:,.0f}" if searching else f"{network:,.0f}"


def _table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])
    return f"## {title}\n\n{''.join(lines)}"
