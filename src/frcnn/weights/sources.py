"""Finding the file of a model that is given by a path, by a name, or not at all."""

from pathlib import Path

from frcnn.core.files import PathLike, home
from frcnn.core.published import RELEASED
from frcnn.weights.model_file import save_model

BUILT_IN = "builtin"
BUILT_IN_PATH = Path(__file__).parent / "builtin.safetensors"


def model_path(source: PathLike | None) -> Path:
    """A file or a folder of the same name comes before a named model."""
    path = Path(BUILT_IN if source is None else source)
    if source is None or (str(path) == BUILT_IN and not path.exists()):
        return BUILT_IN_PATH
    if str(path) not in RELEASED or path.exists():
        return path
    if not (imported := home() / f"{path}.safetensors").exists():
        from frcnn.weights.importing import import_released

        save_model(import_released(str(path)), imported)
    return imported
