"""`frcnn serve`."""

import os
import signal
from dataclasses import replace
from typing import Annotated

from typer import Option

from frcnn.cli.listening import listen_on
from frcnn.cli.options import Masks, ModelOptions, with_model_options
from frcnn.utils.console import note
from frcnn.utils.errors import needing_extra

_SHUTDOWN_SECONDS = 5  # for the requests under way, of which a stalled upload would take a minute


@with_model_options
def serve(
    options: ModelOptions,
    masks: Masks = None,
    host: Annotated[
        str, Option(help="The address to listen on. 0.0.0.0 lets other machines in.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    queue: Annotated[int, Option(min=1, help="The most images in the queue. More get 503.")] = 16,
    max_megabytes: Annotated[float, Option(min=0, max=1e4, help="The largest upload. Larger get 413.")] = 32,
    max_megapixels: Annotated[float, Option(min=0, max=500, help="The largest image. Larger get 413.")] = 120,
) -> None:
    """Detect over HTTP, with a page to try it on."""
    with needing_extra("the server"):
        import uvicorn

        from frcnn.server.app import Limits, create_app

    with listen_on(host, port) as listener:
        detector = replace(options, masks=masks).load()
        app = create_app(detector, Limits(queue, int(max_megabytes * 1e6), int(max_megapixels * 1e6)))
        note(f"Serving on http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}")
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_SHUTDOWN_SECONDS)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, _exit_at_once)  # uvicorn passes the signal on once it has shut down
        uvicorn.Server(config).run([listener])


def _exit_at_once(number: int, _: object) -> None:
    """An ordinary exit would wait for the detection that is under way, which cannot be interrupted."""
    os._exit(128 + number)
