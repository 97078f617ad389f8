"""`frcnn label` and `frcnn data next`."""

import json
import os
import secrets
import shlex
import signal
import socket
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from frcnn.api.labelling import labelling, next_photos
from frcnn.api.words import as_words
from frcnn.cli.listening import listen_on
from frcnn.cli.options import (
    AsJson,
    Device,
    ModelOptions,
    Precision,
    Settings,
    parse_settings,
    with_model_options,
)
from frcnn.config.changes import with_changes
from frcnn.config.presets import DEFAULT_PRESET, preset_named
from frcnn.config.published import RELEASED
from frcnn.utils.console import note
from frcnn.utils.errors import ModelError, needing_extra

_SHUTDOWN_SECONDS = 5


def label(
    photos: Annotated[Path, Argument(help="A folder of photos, a video, or a dataset to correct.")],
    out: Annotated[Path, Option(help="The dataset's folder. Name it again to go on where you stopped.")],
    classes: Annotated[
        list[str] | None, Option(metavar="A,B", help="The classes. You can also add them on the page.")
    ] = None,
    words: Annotated[
        list[str] | None, Option(metavar="A,B", help="Classes whose first suggestions come from their names.")
    ] = None,
    model: Annotated[
        Path | None,
        Option(help="The model that suggests boxes until your own does better.", show_default="builtin"),
    ] = None,
    host: Annotated[
        str, Option(help="The address to listen on. With 0.0.0.0, other machines get in by a key.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8001,
    settings: Settings = None,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Label photos on a local page, with a model that learns from you as you go."""
    with needing_extra("the labelling page"):
        import uvicorn

        from frcnn.labelling.assisted.routes import create_app, is_loopback

    # The models load once the page is open, so the likeliest mistakes are caught here.
    changes = parse_settings(settings)
    with_changes(preset_named(DEFAULT_PRESET), changes)
    if model and not (words or model.exists() or str(model) in ("builtin", "builtin-fast", *RELEASED)):
        raise ModelError(f"{model} does not exist")
    with ExitStack() as stack:
        listener = stack.enter_context(listen_on(host, port))
        opening = labelling(
            photos,
            out,
            classes=[name for text in classes or () for name in text.split(",") if name.strip()],
            words=as_words(",".join(words)) if words else (),
            model=model,
            settings=changes,
            device=device,
            precision=precision,
        )
        assistant = stack.enter_context(opening)
        password = "" if is_loopback(host) else secrets.token_urlsafe(9)
        app = create_app(assistant, password)

        def finish(number: int, _: object) -> None:
            """An ordinary exit would wait for the step that the model is in."""
            with assistant.project.lock:
                if confirmed := sum(photo.is_confirmed for photo in assistant.project.listed()):
                    command = f"frcnn train {shlex.quote(str(out))} --out runs/mine"
                    note(f"{confirmed} confirmed photo(s) are in {out}. To train on them, run: {command}")
                stack.close()
                os._exit(128 + number)

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, finish)  # uvicorn passes the signal on once it has shut down
        name = socket.gethostname() if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        address = f"http://{name}:{listener.getsockname()[1]}" + (f"/?key={password}" if password else "")
        note(f"Every change is saved at once, and Ctrl-C stops. Label your photos on {address}")
        threading.Thread(target=assistant.run, daemon=True).start()
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_SHUTDOWN_SECONDS)
        uvicorn.Server(config).run([listener])


@with_model_options
def next_(
    photos: Annotated[Path, Argument(help="A folder of photos, or a dataset in which some lack labels.")],
    options: ModelOptions,
    count: Annotated[int | None, Option(min=1, help="How many to list.", show_default="all")] = None,
    as_json: AsJson = False,
) -> None:
    """List the photos that are most worth labelling, best first."""
    best = next_photos(photos, options.load(), count)
    if as_json:
        print(json.dumps([{"image": str(p.image), "worth": p.worth, "objects": p.objects} for p in best]))
    else:
        print(*(photo.image for photo in best), sep="\n")
