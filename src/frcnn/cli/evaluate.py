"""`frcnn evaluate`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from frcnn.api import evaluation
from frcnn.api.datasets import read_dataset
from frcnn.api.distributed import join_process_group
from frcnn.api.entries import Source
from frcnn.cli.options import (
    ClassMap,
    DataFormat,
    ModelOptions,
    ScoredSplit,
    Truth,
    parse_numbers,
    with_model_options,
)
from frcnn.evaluation.analysis.comparison import Comparison, Difference, signed
from frcnn.evaluation.protocols import IOU_TYPES, PROTOCOLS, protocol_named
from frcnn.evaluation.scores import Scores, as_cells
from frcnn.evaluation.windows import USUAL_RATE, WindowCurve, evaluate_window_file
from frcnn.utils.console import count_of_classes, note, print_table, shortened
from frcnn.utils.errors import SettingError

_WINDOWS = "fppw"
_WINDOW_RATES = (1e-6, 1e-5, USUAL_RATE, 1e-3, 1e-2, 1e-1)
# More columns than these would not fit a terminal. The rest are given for the mean alone.
_MAX_COLUMNS = 6


@with_model_options
def evaluate(
    truth: Truth,
    context: Context,
    options: ModelOptions,
    model: Annotated[
        list[Path] | None,
        Option(
            help="A model file, a run's folder, or a model's name. Repeat it to compare.",
            show_default="builtin",
        ),
    ] = None,
    detections: Annotated[
        list[Path] | None,
        Option(help="Results in a benchmark's format, or the output of detect --json. Repeat it to compare."),
    ] = None,
    split: ScoredSplit = None,
    protocol: Annotated[
        str | None,
        Option(
            help=f"{', '.join(PROTOCOLS)}; or {_WINDOWS} for window scores.",
            show_default="coco, with a cap on detections that fits the truth",
        ),
    ] = None,
    iou_type: Annotated[
        str | None,
        Option(metavar="|".join(IOU_TYPES), help="What is scored.", show_default="bbox; rotated for dota"),
    ] = None,
    sigmas: Annotated[
        str | None,
        Option(
            metavar="A,B",
            help="The keypoints' tolerances, or one for all.",
            show_default="COCO's for 17 points, else 1/K",
        ),
    ] = None,
    iou: Annotated[
        float | None, Option(help="The overlap of a match.", show_default="the protocol's")
    ] = None,
    threshold: Annotated[
        float | None, Option(help="Drop detections that score less.", show_default="keep all")
    ] = None,
    max_detections: Annotated[
        int | None, Option(help="The cap on detections.", show_default="the protocol's")
    ] = None,
    class_map: ClassMap = None,
    report: Annotated[
        Path | None, Option(metavar="FILE.html", help="Write a page that shows what to fix.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print every figure as JSON.")] = False,
    data_format: DataFormat = None,
) -> None:
    """Score a model, or any detector's results, by a benchmark's rules. Several are compared."""
    if protocol and protocol.lower() == _WINDOWS:
        others = (split, iou, threshold, class_map, report)
        if model or detections or any(given is not None for given in others):
            raise SettingError(
                f"{_WINDOWS} takes only a CSV file of each window's label and score, and --json"
            )
        _print_windows(evaluate_window_file(truth), as_json)
        return
    group = join_process_group(options.device)
    options = replace(options, masks=protocol_named(protocol or "coco").for_iou_type(iou_type).scores_masks)
    dataset = read_dataset(truth, format=data_format)
    given: dict[str, Sequence[Source]] = {
        "model": [replace(options, model=path).load() for path in model or ()],
        "detections": detections or [],
    }
    # The context lists options in the order in which they were first typed, and the first is the baseline.
    sources = [source for option in context.params for source in given.get(option, ())] or [options.load()]
    score = (
        partial(evaluation.compare, dataset, sources)
        if len(sources) > 1
        else partial(evaluation.evaluate, dataset, sources[0])
    )
    scores = score(
        split=split,
        protocol=protocol,
        iou=iou,
        threshold=threshold,
        max_detections=max_detections,
        class_map=class_map,
        report=report,
        iou_type=iou_type,
        sigmas=parse_numbers(sigmas, "a list of sigmas, such as 0.05,0.1"),
    )
    if not group.is_rank_zero:
        return
    if as_json:
        print(json.dumps(scores.to_dict()))
    elif isinstance(scores, Comparison):
        _print_comparison(scores)
    else:
        _print_scores(scores)
    if report:
        note(f"The report is in {report}.")


def _heading(scores: Scores) -> str:
    of_what = "" if scores.iou_type == "bbox" else f"The {IOU_TYPES[scores.iou_type].plural} in "
    sense = "; the figures are miss rates, so lower is better" if scores.subsets else ""
    return f"{of_what}{scores.images} images, by the {scores.protocol} protocol{sense}"


def _print_scores(scores: Scores) -> None:
    print(_heading(scores))
    names = list(scores.summary)[: 1 if scores.subsets else _MAX_COLUMNS]
    objects = scores.objects

    def row(figures: Mapping[str, float]) -> list[str]:
        return as_cells(figures[name] for name in names)

    rows = ([name, str(objects[name]), *row(figures)] for name, figures in scores.per_class.items())
    print_table(["class", "objects", *names], rows, ["all", str(sum(objects.values())), *row(scores.summary)])
    if scores.subsets:
        rows = (
            [name, str(subset.counted_boxes), *as_cells([subset.log_average_miss_rate])]
            for name, subset in scores.subsets.items()
        )
        print_table(["subset", "objects", "log-average miss rate"], rows)
    elif rest := list(scores.summary.items())[len(names) :]:
        print("\n" + "  ".join(f"{name} {as_cells([value])[0]}" for name, value in rest))
    for title, groups in (("superclass", scores.per_superclass), ("relabelled to", scores.relabelled)):
        if groups:
            print_table([title, *names], ([name, *row(figures)] for name, figures in groups.items()))
    if (threshold := scores.threshold) is not None:
        rows = ([name, *as_cells(curve.at(threshold)[1:])] for name, curve in scores.curves.items())
        print_table([f"at a score of {threshold}", "precision", "recall", "F1"], rows)


def _print_comparison(comparison: Comparison) -> None:
    letters = comparison.letters
    baseline = comparison.scores[comparison.baseline]
    headline = next(iter(baseline.summary))
    print(_heading(baseline))
    for name, letter in letters.items():
        print(f"{letter}: {name}")
    if len(letters) > 2:
        everyone = comparison.scores.values()
        rows = (
            [figure, *as_cells(scores.summary[figure] for scores in everyone)] for figure in baseline.summary
        )
        print_table(["figure", *letters.values()], rows)

    def row(name: str, before: float, after: float, difference: Difference) -> list[str]:
        value, low, high = map(signed, difference[:3])
        return [name, *as_cells([before, after]), value, f"{low} to {high}", difference.verdict]

    for name, differences in comparison.differences.items():
        scores = comparison.scores[name]
        letter = letters[name]
        columns = ["A", letter, f"{letter} - A", "95% interval", "verdict"]
        rows = (
            row(group, baseline.per_class[group][headline], scores.per_class[group][headline], difference)
            for group, difference in comparison.per_class[name].items()
        )
        print_table([f"{headline} of", *columns], rows)
        rows = (
            row(figure, baseline.summary[figure], scores.summary[figure], difference)
            for figure, difference in differences.items()
        )
        print_table(["figure", *columns], rows)
        verdicts = comparison.classes_by_verdict(name)
        for verdict, changed in verdicts.items():
            if changed and verdict in ("better", "worse"):
                print(f"\n{letter} is {verdict} in {count_of_classes(len(changed))}: {shortened(changed)}")
    if (threshold := baseline.threshold) is not None:
        rows = (
            [f"{group} in {letters[name]}", *as_cells(scores.curves[group].at(threshold)[1:])]
            for group in baseline.curves
            for name, scores in comparison.scores.items()
        )
        print_table([f"at a score of {threshold}", "precision", "recall", "F1"], rows)


def _print_windows(curve: WindowCurve, as_json: bool) -> None:
    rates = {f"{rate:.0e}": curve.miss_rate_at(rate) for rate in _WINDOW_RATES}
    if as_json:
        points = {name: values.tolist() for name, values in vars(curve).items()}
        print(json.dumps({"protocol": _WINDOWS, "miss_rate_at_fppw": rates, "curve": points}))
    else:
        rows = zip(rates, as_cells(rates.values()), strict=True)
        print_table(["false positives per window", "miss rate (lower is better)"], rows)
