"""Fetching the playlists, keys and segments of HLS for FFmpeg."""

import re
import tempfile
import time
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from urllib.parse import urljoin

import av

from frcnn.video.stream_errors import FAILURES, StreamError, explained
from frcnn.video.web import Client

_RETRY_PAUSES = (0.1, 0.5)
_LINK = re.compile(r'^[^#\s].*|(?<=URI=")[^"]+', re.MULTILINE)


class Segments:
    """PyAV prints an error that is raised in its callback, so `fetch` keeps it, and gives an empty file."""

    def __init__(self, client: Client) -> None:
        self.error: BaseException | None = None
        self.is_broken = False
        """A segment is missing. FFmpeg would go on to the next in silence."""
        self._client = client

    def fetch(self, url: str, _flags: int, options: dict[str, str]) -> BytesIO:
        try:
            if not self.is_broken:
                return BytesIO(self._content(url, options))
        except StreamError as error:
            self.error = error
            self.is_broken = ".m3u" not in url  # a stream plays without one of its variants
        except BaseException as error:  # such as Ctrl-C
            self.error = error
            self.is_broken = True
        return BytesIO()

    def _content(self, url: str, options: dict[str, str]) -> bytes:
        if url.startswith(("crypto+", "crypto:")):
            return _decrypted(self._content(url[len("crypto+") :], options), options["key"], options["iv"])
        for pause in _RETRY_PAUSES:
            with suppress(*FAILURES):
                return self._download(url, options)
            time.sleep(pause)
        try:
            return self._download(url, options)
        except FAILURES as error:
            raise explained(error) from None

    def _download(self, url: str, options: dict[str, str]) -> bytes:
        start = int(options.get("offset", 0))
        end = int(options.get("end_offset", 0))
        with self._client.get(url, f"{start}-{end - 1}" if end else None) as response:
            content = response.read()
        if end and response.status != 206:  # the server has sent the whole file
            return content[start:end]
        if not content.startswith(b"#EXTM3U"):
            return content
        # FFmpeg does not learn of a redirect, and would take the links to start from the first address.
        playlist = content.decode(errors="replace")
        return _LINK.sub(lambda link: urljoin(response.url, link[0].strip()), playlist).encode()


def _decrypted(segment: bytes, key: str, iv: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "segment")
        path.write_bytes(segment)
        with av.open(f"crypto:{path}", format="data", options={"key": key, "iv": iv}) as container:
            return b"".join(map(bytes, container.demux()))
