"""Train a teacher and its students, and print each one's scores and the time of its ONNX file.

python benchmarks/distillation.py DATA... --yolo WEIGHTS --out DIR
python benchmarks/distillation.py DATA... --photos 20 --out DIR

With --photos, only so many training photos keep their labels, and the rest are a student's unlabelled ones.
Trainings that DIR already holds are not repeated.
"""

import argparse
import contextlib
import shutil
import sys
from pathlib import Path

import frcnn
from against_yolo import Yolo, output_of, write_copies
from tradeoff import Yolo as ExportedYolo
from tradeoff import milliseconds

_YOLO_SIZE = 640  # at which it trains


def trained(data, run, minutes, *flags):
    """The ONNX file of a run."""
    if not (exported := run.with_suffix(".onnx")).exists():
        training = ["train", data, "--out", run, "--minutes", minutes, "--resume", *flags]
        output_of([sys.executable, "-m", "frcnn", *training])
        frcnn.export_model(run, exported)
    return frcnn.load(exported, device="cpu")


def our_models(source, folder, options):
    data, teacher = folder / "data", folder / "teacher"
    models = {"Teacher": trained(data, teacher, options.teacher_minutes)}
    students = {"alone": []}
    if options.photos:
        # Training leaves out those of them that are labelled.
        (unlabelled := folder / "other photos").mkdir(exist_ok=True)
        for sample in frcnn.read_dataset(source).split("train").samples:
            shutil.copy(sample.path, unlabelled)
        students["unlabelled"] = ["--teacher", teacher, "--unlabelled", unlabelled]
    for name in students:
        flags = ["--preset", "fast", *students[name]]
        models[f"Student, {name}"] = trained(data, folder / name, options.student_minutes, *flags)
    return models


def rows_of(source, options):
    folder = options.out / f"{source.name}, {options.photos or 'all'} photos, {options.split}"
    if not (folder / "data").exists():
        write_copies(source, folder, options.split, options.photos, seed=0)
    truth, models = frcnn.read_dataset(folder / "truth"), our_models(source, folder, options)
    summaries = {name: frcnn.evaluate(truth, model).summary for name, model in models.items()}
    if options.yolo:
        peer, minutes = Yolo(options.yolo), options.teacher_minutes + options.student_minutes
        if not (found := folder / f"{peer.name}.jsonl").exists():
            photos = folder / "truth" / "images" / options.split
            found.write_text(peer.detections(folder / "data", photos, folder / peer.name, minutes, seed=0))
        summaries[peer.name] = frcnn.evaluate(truth, found).summary
        models[peer.name] = ExportedYolo(folder / peer.name / "weights" / "last.pt", _YOLO_SIZE, folder)
    times = milliseconds(models, [sample.path for sample in truth.samples])
    return [
        f"| {source.name} | {name} | {summary['AP']:.3f} | {summary['AP50']:.3f} "
        f"| {summary['AP50'] / summaries['Teacher']['AP50']:.0%} "
        f"| {times[name]:.0f} ms | {times['Teacher'] / times[name]:.1f} |"
        for name, summary in summaries.items()
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--yolo", type=Path, help="the peer's weights, to train for both minutes together")
    parser.add_argument("--teacher-minutes", type=float, default=10)
    parser.add_argument("--student-minutes", type=float, default=20)
    parser.add_argument("--photos", type=int, help="how many photos keep their labels")
    parser.add_argument("--split", choices=["val", "test"], default="val", help="choose designs on val")
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    with contextlib.redirect_stdout(sys.stderr):
        rows = [row for source in options.data for row in rows_of(source, options)]
    print("| Data | Model | AP | AP50 | Share of the teacher's AP50 | Time | Times as fast as the teacher |")
    print("| --- " * 7 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
