"""Running the manual's example of an ONNX file."""

import re
import shutil
from contextlib import chdir, redirect_stdout
from io import StringIO
from pathlib import Path

from PIL import Image


def names_from_the_manuals_example(model, photo, scratch):
    manual = (Path(__file__).parents[2] / "docs/deployment.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    (example,) = (code for code in examples if "onnxruntime" in code)
    (folder := scratch / "example").mkdir()
    shutil.copy(model, folder / "model.onnx")
    Image.open(photo).save(folder / "street.jpg", "PNG")  # which keeps its pixels
    with chdir(folder), redirect_stdout(StringIO()) as printed:
        exec(example, {})
    return [line.split()[0] for line in printed.getvalue().splitlines()]
