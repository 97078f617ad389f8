"""A study's results as Markdown, beside the published figures."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from frcnn.config.two_stage_spec import TwoStageSpec
from frcnn.data.dataset import Dataset
from frcnn.data.files import read_text
from frcnn.paper.presets import VGG16
from frcnn.paper.proposers import CLASSICAL, EDGE_BOXES, SELECTIVE_SEARCH
from frcnn.paper.proposing import plot_recall
from frcnn.paper.tables.lineage import lineage_of
from frcnn.paper.tables.rows import TABLES, TIMES, Row, tables_for
from frcnn.paper.tables.study import RESULTS_NAME, Study
from frcnn.report.saving import save_plot
from frcnn.training.run_folder import holds_keys
from frcnn.utils.console import log
from frcnn.utils.files import write_text
from frcnn.utils.outputs import guard_outputs

_PAGE = "tables.md"
_RECALL_PLOT = "recall.png"
_LINEAGE_PLOT = "lineage.png"


def guard_folder(out: Path, dataset: Dataset) -> None:
    """Only an earlier study's files may be replaced."""
    names = [_PAGE, _RECALL_PLOT, _LINEAGE_PLOT, RESULTS_NAME, *(f"{method}.jsonl" for method in CLASSICAL)]
    outputs = [*_section_files(out).values(), *(out / name for name in names)]
    study_keys = {"format_version", "preset", "results"}
    guard_outputs(outputs, dataset.files(), may_replace=lambda _: holds_keys(out / RESULTS_NAME, study_keys))


def write_page(study: Study, wanted: Iterable[str]) -> Iterator[str]:
    """Measure one table at a time, and yield each section once it is on the page."""
    heading = (
        f"# The paper's tables\n\n`{study.preset_name}` on {len(study.train):,} training and "
        f"{len(study.test):,} test images, on {study.runtime}. Epochs in each step: {study.epochs}.\n"
        "Scores are mAP in percent, by the `voc2007` protocol.\n"
    )
    yield heading
    tables = tables_for(study.preset.model)
    others = {"V": _times, "recall": _recall, "lineage": _lineage}
    files = _section_files(study.out)
    for name in wanted:
        section = others[name](study) if name in others else _scores(study, name, *tables[name])
        write_text(files[name], section)
        made = [read_text(path) for path in files.values() if path.exists()]
        write_text(study.out / _PAGE, "\n".join([heading, *made]))
        yield section


def _section_files(out: Path) -> dict[str, Path]:
    """Each section is kept, so that the page also has those of earlier commands."""
    return {name: out / "sections" / f"{name}.md" for name in TABLES}


def _times(study: Study) -> str:
    times = {f"Here, {key}": steps for key, steps in study.times().items()}
    times |= {f"The paper, {key}": list(steps) for key, steps in TIMES.items()}
    header = ["System", "Convolutions", "Proposals", "Regions", "Total"]
    rows = [[key, *(f"{value:,.0f}" for value in steps)] for key, steps in times.items()]
    return _table("Table V. Milliseconds an image (the paper: a K40 GPU)", header, rows)


def _recall(study: Study) -> str:
    methods = {"RPN": "rpn", "Selective Search": SELECTIVE_SEARCH}
    methods |= {"EdgeBoxes": EDGE_BOXES} if study.edge_model else {}
    plot_recall({key: study.recalls(method) for key, method in methods.items()}, study.out / _RECALL_PLOT)
    return f"## Figure 4. Recall against IoU\n\n![Recall against IoU]({_RECALL_PLOT})\n"


def _scores(study: Study, name: str, title: str, rows: Sequence[Row]) -> str:
    if any(row.detector.proposals for row in rows):
        _warn_of_easy_background(study.preset.model.two_stage)
    cells = []
    for row in rows:
        here = f"{study.mean_ap(row):.1f}" if study.can_measure(row) else "not measured"
        cells.append([row.label, here, "" if row.published is None else f"{row.published:.1f}"])
    return _table(f"Table {name}. {title}" if name.isupper() else title, ["Row", "Here", "The paper"], cells)


def _warn_of_easy_background(head: TwoStageSpec) -> None:
    """Most boxes of Selective Search touch no object, while those of an RPN crowd around the objects."""
    paper = VGG16.two_stage
    if not head.roi_sampler.matcher.min_negative_iou or head.nms_iou > paper.nms_iou:
        log.warning(
            "without the paper's RoI sampler and NMS, a head that learns from Selective Search does badly on "
            "an RPN's proposals; docs/paper.md has the settings"
        )


def _lineage(study: Study) -> str:
    rows = []
    here = {}
    published = {}
    for row, their_time, published_on in lineage_of(study.preset.model, study.changes):
        assert row.published is not None
        score = study.mean_ap(row)
        time = study.milliseconds(row.detector)
        searching = study.searching_milliseconds() if row.detector.proposals else 0
        their_searching = TIMES["VGG-16, Selective Search"][1] if row.detector.proposals else 0
        here[row.label] = time + searching, score
        if their_time:
            published[row.label] = their_time + their_searching, row.published
        theirs = [f"{row.published:.1f}", _time(their_time, their_searching) if their_time else ""]
        rows.append([row.label, f"{score:.1f}", _time(time, searching), *theirs, published_on])
    _plot_lineage({"Here": here, "As published, on VGG-16": published}, study.out / _LINEAGE_PLOT)
    of_theirs = ["Published mAP", "Published milliseconds", "Trained and timed on"]
    table = _table("The lineage", ["Detector", "mAP", "Milliseconds", *of_theirs], rows)
    plot = f"![mAP against milliseconds]({_LINEAGE_PLOT})"
    return f"{table}\nA second time is that of Selective Search.\n\n{plot}\n"


def _plot_lineage(panels: Mapping[str, Mapping[str, tuple[float, float]]], path: Path) -> None:
    """Each panel has the milliseconds and the mAP of each detector."""
    figure = Figure(figsize=(5 * len(panels), 3.8), layout="constrained")
    names = list(dict.fromkeys(name for points in panels.values() for name in points))
    for axes, (title, points) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for name, point in points.items():
            axes.plot(*point, "o", color=f"C{names.index(name)}")
            axes.annotate(name, point, (0, 6), textcoords="offset points", ha="center", fontsize=9)
        axes.set(title=title, xlabel="milliseconds an image, with proposals", ylabel="mAP", xscale="log")
        axes.xaxis.set(major_formatter=StrMethodFormatter("{x:,g}"), minor_formatter=NullFormatter())
        axes.margins(0.15)
        axes.grid(alpha=0.3)
    save_plot(figure, path)


def _time(network: float, searching: float) -> str:
    return f"{network:,.0f} + {searching:,.0f}" if searching else f"{network:,.0f}"


def _table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])
    return f"## {title}\n\n{''.join(lines)}"
