"""The errors that a user can mend. The command line prints these without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class FrcnnError(Exception):
    """A problem with an input or a setting. The message says where it is and what to do."""


class DatasetError(FrcnnError):
    """Annotations or detections cannot be read."""


class NoLabelsError(DatasetError):
    """A folder holds no labels in a known format. It may hold photos that are yet to be labelled."""

    def __init__(self, message: str, has_suspects: bool = False) -> None:
        super().__init__(message)
        self.has_suspects = has_suspects
        """Whether the message names a file that may have been meant as labels."""


class ImageError(FrcnnError):
    """An image cannot be read."""


class TooLargeError(ImageError):
    """An image has more pixels than the limit."""


class ModelError(FrcnnError):
    """A model file or pretrained weights cannot be loaded."""


class SettingError(FrcnnError):
    """An option has a value that cannot be used."""


class TrainingError(FrcnnError):
    """A training run cannot start or go on."""


@contextmanager
def needing_extra(what: str, kind: type[FrcnnError] = FrcnnError) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name == "torch":
            raise kind(
                f"{what} needs torch; run `pip install .` in frcnn's folder. Without it, only ONNX files "
                "run, as in --model FILE.onnx"
            ) from error
        raise kind(
            f"{what} needs {error.name}, which comes with frcnn's extra `all`; "
            "run `pip install '.[all]'` in frcnn's folder"
        ) from error
