"""Time `frcnn detect` on a folder, and caching features, in each precision and in other checkouts.

python benchmarks/precision.py PHOTOS [--model MODEL]... [--checkout OLD]
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

_PROGRAM = """
import pathlib, sys, time, torch, frcnn
model, folder, precision = sys.argv[1:]
photos = sorted(pathlib.Path(folder).iterdir())
detector = frcnn.load(model, precision=precision)
detector.detect(photos[0])
started = time.perf_counter()
list(detector.detect_many(photos))
detecting = (time.perf_counter() - started) / len(photos)

backend = detector._backend
pixels = 255 * torch.rand(1, 378, 504, 3)
with torch.no_grad(), backend.runtime.autocast():
    times = []
    for _ in range(7):
        started = time.perf_counter()
        backend.network.backbone(pixels)
        times.append(time.perf_counter() - started)
print(detecting, sorted(times)[3])
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos")
    parser.add_argument("--model", action="append", help="by default, builtin")
    parser.add_argument("--checkout", type=Path, action="append", default=[])
    options = parser.parse_args()
    here = Path(__file__).resolve().parents[1]
    trials = [(here, "auto"), (here, "float32"), *((checkout, "auto") for checkout in options.checkout)]
    print(f"| Model | Checkout | Precision | A photo | The backbone at 504 pixels |\n{'| --- ' * 5}|")
    for model in options.model or ["builtin"]:
        for checkout, precision in trials:
            command = [sys.executable, "-c", _PROGRAM, model, options.photos, precision]
            output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(checkout / "src")})
            times = " | ".join(f"{1000 * float(seconds):.0f} ms" for seconds in output.split())
            print(f"| {model} | {checkout.name} | {precision} | {times} |", flush=True)


if __name__ == "__main__":
    main()
