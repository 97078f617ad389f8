"""Set frcnn up in its own environment with nothing but Python, then run the demo or the tests.

The environment is `.venv` in the checkout, or the folder that FRCNN_VENV names.
"""

import argparse
import itertools
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ENVIRONMENT = Path(os.environ.get("FRCNN_VENV", ROOT / ".venv")).resolve()
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
SAMPLE = "examples/hardware"


def run(module: str, *arguments: str) -> None:
    print("\n$", module, *arguments, file=sys.stderr, flush=True)
    if status := subprocess.run([PYTHON, "-m", module, *arguments], cwd=ROOT).returncode:
        sys.exit(status)


def set_up(package: str) -> None:
    if not PYTHON.exists():
        venv.create(ENVIRONMENT, with_pip=True)
    run("pip", "install", "--quiet", "--disable-pip-version-check", "--editable", package)


def demo() -> None:
    folders = (f"runs/demo{number if number > 1 else ''}" for number in itertools.count(1))
    out = next(folder for folder in folders if not (ROOT / folder).exists())
    run("frcnn", "train", SAMPLE, "--out", out, "--minutes", "1.5")
    run("frcnn", "detect", f"{SAMPLE}/images/test", "--model", out, "--out", f"{out}/detected")
    run("frcnn", "evaluate", SAMPLE, "--model", out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["demo", "test", "setup"])
    job = parser.parse_args().job
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"frcnn needs Python 3.11 or later, and this is {sys.version.split()[0]}")
    set_up("." if job == "demo" else ".[dev]")
    if job == "demo":
        demo()
    elif job == "test":
        run("pytest", "--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal")


if __name__ == "__main__":
    main()
