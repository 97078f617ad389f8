"""Finding pretrained weights, and downloading them on first use."""

import hashlib
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar
from urllib.error import URLError

from huggingface_hub import constants, hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

from frcnn.utils.console import log
from frcnn.utils.errors import ModelError
from frcnn.utils.files import home

T = TypeVar("T")

_HUB_FILE = "model.safetensors"
_MODEL_FILES = ["*.safetensors", "*.json", "*.txt"]  # no code, and no pickle
# The built-in model demands this backbone's checksum, so a later upload must not take its place.
_REVISIONS = {"facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056"}
_PAUSES = (1, 3, 10)  # seconds, before each further try
# No server, a refusal, a wrong name, or a cache that cannot be written: the download never began.
_LASTING_ERRORS = (EntryNotFoundError, URLError, HfHubHTTPError, ValueError, PermissionError)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fetch(source: str) -> Path:
    """The safetensors file that `source` names, or that of a hub repository."""
    if source.endswith(".safetensors") or Path(source).is_file():
        return Path(source)
    if (by_hand := home() / f"{source.rpartition('/')[2]}.safetensors").is_file():
        return by_hand
    revision = _REVISIONS.get(source, "main")
    try:
        cached = try_to_load_from_cache(source, _HUB_FILE, revision=revision)
        if isinstance(cached, str):
            return Path(cached)
        with _without_telemetry():
            return Path(retried(lambda: hf_hub_download(source, _HUB_FILE, revision=revision), source))
    except Exception as error:  # the hub's client raises those of whichever HTTP library it uses
        raise ModelError(
            f"the pretrained backbone {source} could not be downloaded ({type(error).__name__}). Fetch "
            f"https://huggingface.co/{source}/resolve/{revision}/{_HUB_FILE} and save it as {by_hand}"
        ) from error


def fetch_folder(name: str) -> Path:
    """The folder of one of transformers' models on the hub, with its configuration and its tokenizer."""
    snapshot = partial(snapshot_download, name, allow_patterns=_MODEL_FILES)
    try:
        with suppress(EntryNotFoundError):
            return Path(snapshot(local_files_only=True))
        with _without_telemetry():
            return Path(retried(snapshot, name))
    except Exception as error:
        raise ModelError(
            f"{name} is no folder here, and could not be downloaded ({type(error).__name__}). Save the files "
            f"of https://huggingface.co/{name} in a folder, and give that as the model"
        ) from error


def retried(download: Callable[[], T], name: str) -> T:
    """Try a download again if it is cut, which each client reports in several ways of its own."""
    for pause in _PAUSES:
        try:
            return download()
        except _LASTING_ERRORS:
            raise
        except Exception as error:
            log.warning("the download of %s broke off (%s); trying again", name, type(error).__name__)
            time.sleep(pause)
    return download()


@contextmanager
def _without_telemetry() -> Iterator[None]:
    """The client reads its environment variable only on import, which the program may have done already."""
    former = constants.HF_HUB_DISABLE_TELEMETRY
    constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        yield
    finally:
        constants.HF_HUB_DISABLE_TELEMETRY = former


def fetch_checked(source: str, sha256: str) -> Path:
    if sha256_of(path := fetch(source)) != sha256:
        raise ModelError(
            f"{path.resolve()} is not the {source} that this model was trained on, whose SHA-256 is "
            f"{sha256}; delete it, and it will be downloaded again"
        )
    return path
