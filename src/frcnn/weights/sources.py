"""Finding the file of a model that is given by a path, by a name, or not at all."""

from pathlib import Path

from frcnn.config.published import RELEASED
from frcnn.utils.files import PathLike, home
from frcnn.weights.model_file import save_model

BUILT_IN = "builtin"
BUILT_IN_FAST = "builtin-fast"
BUILT_IN_PATH = Path(__file__).parent / f"{BUILT_IN}.safetensors"
BUILT_IN_FAST_PATH = BUILT_IN_PATH.with_stem(BUILT_IN_FAST)
_SHIPPED = {BUILT_IN: BUILT_IN_PATH, BUILT_IN_FAST: BUILT_IN_FAST_PATH}
UNFINISHED_MARK = "frcnn-resume/data.json"
"""A run is unfinished for as long as this file is in its folder."""


def model_path(source: PathLike | None) -> Path:
    """A file or a folder of the same name comes before a named model."""
    if source is None:
        return BUILT_IN_PATH
    name = str(path := Path(source))
    if name not in (*_SHIPPED, *RELEASED) or path.exists():
        return path
    if name in _SHIPPED:
        return _SHIPPED[name]
    if not (imported := home() / f"{name}.safetensors").exists():
        from frcnn.weights.importing.convert import import_released

        save_model(import_released(name), imported)
    return imported
