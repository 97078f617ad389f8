"""Running the examples of docs/deployment.md as they are printed there."""

import re
import shutil
from contextlib import chdir, redirect_stdout
from io import StringIO
from pathlib import Path
from tempfile import mkdtemp

from PIL import Image


def run_examples(model, photo, scratch, *marks):
    """The variables that the examples with these words leave, with their output as `printed`."""
    manual = (Path(__file__).parents[2] / "docs/deployment.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    folder = Path(mkdtemp(dir=scratch))
    shutil.copy(model, folder / "model.onnx")
    Image.open(photo).save(folder / "street.jpg", "PNG")  # which keeps its pixels
    variables = {}
    with chdir(folder), redirect_stdout(StringIO()) as printed:
        for mark in marks:
            (example,) = (code for code in examples if mark in code)
            exec(example, variables)
    return variables | {"printed": printed.getvalue()}


def names_from_the_manuals_example(model, photo, scratch):
    printed = run_examples(model, photo, scratch, "onnxruntime")["printed"]
    return [line.split()[0] for line in printed.splitlines()]
