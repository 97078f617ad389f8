"""Time a whole process that detects in one photo, for frcnn and for Ultralytics, in turn.

python benchmarks/startup.py PHOTO --yolo WEIGHTS [--model MODEL]...
"""

import argparse
import os
import statistics
import subprocess
import sys
import time

_ULTRALYTICS = "import sys; from ultralytics import YOLO; YOLO(sys.argv[1]).predict(sys.argv[2])"


def seconds(arguments):
    started, environment = time.perf_counter(), os.environ | {"YOLO_OFFLINE": "true"}
    subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, check=True)
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photo")
    parser.add_argument("--yolo", required=True, help="the peer's weights")
    parser.add_argument("--model", action="append", help="by default, the built-in one")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    commands = {"Ultralytics": ["-c", _ULTRALYTICS, options.yolo, options.photo]}
    for model in options.model or ["builtin"]:
        commands[model] = ["-m", "frcnn", "detect", options.photo, "--model", model]
    # The first turn fills the disk's cache.
    _, *turns = ([seconds(command) for command in commands.values()] for _ in range(1 + options.repeats))
    medians = [statistics.median(times) for times in zip(*turns, strict=True)]
    print("| Process | Seconds | Ratio to Ultralytics |\n| --- | --- | --- |")
    for name, median in zip(commands, medians, strict=True):
        print(f"| {name} | {median:.1f} | {median / medians[0]:.2f} |")


if __name__ == "__main__":
    main()
