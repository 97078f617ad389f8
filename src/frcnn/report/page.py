"""The report of an evaluation or a comparison: one page that needs no other file."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import datetime
from functools import cache
from itertools import chain
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from frcnn.evaluation.analysis.attribution import KINDS, LOOSE_IOU
from frcnn.evaluation.analysis.comparison import MIN_IMAGES, Comparison, Difference, Disagreement, signed
from frcnn.evaluation.analysis.examples import Example
from frcnn.evaluation.curves import best_threshold, rounded_down
from frcnn.evaluation.fairness import FEW_IMAGES
from frcnn.evaluation.protocols import IOU_TYPES
from frcnn.evaluation.scores import UNDEFINED, Scores
from frcnn.report.charts import MISS_RATE, PRECISION_RECALL, Confusion
from frcnn.report.crops import pictures_of
from frcnn.report.inputs import ReportInput
from frcnn.utils.files import write_text
from frcnn.utils.outputs import SIGNATURE

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333", "#8c564b", "#7f3fbf")


def write_report(path: Path, report_input: ReportInput, scores: Scores) -> None:
    diagnosis = scores.diagnosis
    protocol = report_input.protocol
    objects = scores.objects
    assert diagnosis is not None
    perfect = protocol.headline_metric.perfect
    commonest = [name for name, count in Counter(objects).most_common() if count]
    lacking = set(report_input.entries[0].lacking(objects))

    def rank(name: str) -> tuple[bool, float]:
        return name in lacking, -abs(perfect - scores.per_class[name][protocol.headline])

    page = _render(
        "report.html",
        report_input,
        chain(*diagnosis.examples.values(), diagnosis.imprecise_examples),
        entry=report_input.entries[0],
        scores=scores,
        objects=objects,
        diagnosis=diagnosis,
        chart=MISS_RATE if scores.subsets else PRECISION_RECALL,
        colours=dict(zip(sorted(commonest, key=lacking.__contains__), _COLOURS, strict=False)),
        worst_first=sorted(commonest, key=rank),
        confusion=Confusion(diagnosis, report_input.dataset.classes),
    )
    write_text(path, page)


def write_comparison(
    path: Path,
    report_input: ReportInput,
    comparison: Comparison,
    disagreements: Mapping[str, tuple[Disagreement, Disagreement]],
) -> None:
    sides = chain.from_iterable(disagreements.values())
    page = _render(
        "comparison.html",
        report_input,
        chain.from_iterable(side.found_examples + side.false_examples for side in sides),
        comparison=comparison,
        objects=comparison.scores[comparison.baseline].objects,
        disagreements=disagreements,
        min_images=MIN_IMAGES,
    )
    write_text(path, page)


def _render(template: str, report_input: ReportInput, examples: Iterable[Example], **values: object) -> str:
    protocol = report_input.protocol
    is_miss_rate = protocol.headline_metric.kind == "miss rate"
    shape = IOU_TYPES[protocol.iou_type].singular
    page = _environment().get_template(template)
    return page.render(
        signature=SIGNATURE,
        written=datetime.now().astimezone(),
        report_input=report_input,
        headline=protocol.headline,
        measure="miss rate" if is_miss_rate else protocol.headline,
        lower_is_better=is_miss_rate,
        sense=" (miss rate; lower is better)" if is_miss_rate else "",
        shape=shape,
        shapes=IOU_TYPES[protocol.iou_type].plural,
        kind_names={kind: kind.replace("box", shape) for kind in KINDS},
        pictures=pictures_of(examples, report_input),
        loose_iou=LOOSE_IOU,
        few_images=FEW_IMAGES,
        **values,
    )


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("frcnn.report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters |= {
        "best_threshold": best_threshold,
        "counted": _counted,
        "figure": _figure,
        "reach": _reach,
        "score": rounded_down,
        "signed": signed,
    }
    return environment


def _figure(value: float) -> str:
    return "\N{EN DASH}" if value == UNDEFINED or math.isnan(value) else f"{value:z.3f}"


def _reach(differences: Iterable[Difference]) -> float:
    """How far from 0 a plot of these intervals must go."""
    ends = (abs(end) for value, low, high, _ in differences for end in (value, low, high))
    return max(ends, default=0) or 1


def _counted(count: int, singular: str, plural: str = "") -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"
