"""Run the tests with the lowest versions that pyproject.toml allows.

python3 scripts/lowest_versions.py [--venv FOLDER] [PYTEST'S ARGUMENTS]

Run it with the lowest Python too. The environment takes about 8 GB, and stays only if you name its folder.
"""

import argparse
import os
import subprocess
import sys
import venv
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parents[1]


def run_tests(folder: Path, arguments: list[str]) -> int:
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        venv.create(folder, with_pip=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", "uv"], check=True)
    install = [python, "-m", "uv", "pip", "install", "--no-cache", "--python", python]
    lowest = ["--resolution=lowest-direct", "--upgrade", "--requirements=pyproject.toml"]
    subprocess.run([*install, *lowest, "--extra=all", "--extra=opencv"], cwd=ROOT, check=True)
    # The test tools have no floors. What is installed already stays as it is.
    subprocess.run([*install, "--editable", ".[test]"], cwd=ROOT, check=True)
    return subprocess.run([python, "-m", "pytest", *arguments], cwd=ROOT).returncode


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--venv", type=Path, help="keep the environment in this folder")
    options, arguments = parser.parse_known_args()
    with TemporaryDirectory() as scratch:
        return run_tests((options.venv or Path(scratch)).resolve(), arguments)


if __name__ == "__main__":
    sys.exit(main())
