"""HTTP for videos, and for the playlists, keys and segments of HLS.

FFmpeg's own client loses frames in silence: it takes a break in a chunked answer for the end, and skips a
missing segment. It resumes only where the server takes ranges, and does not hand the certificates to trust
on to the segments. httpx would log each address, whose path may hold a key.
"""

import re
import ssl
import tempfile
import time
import urllib.request
import zlib
from base64 import b64encode
from contextlib import suppress
from email.message import Message
from http.client import HTTPResponse, IncompleteRead
from io import SEEK_CUR, SEEK_END, SEEK_SET, BytesIO
from pathlib import Path
from string import punctuation
from typing import IO
from urllib.parse import quote, unquote, urljoin, urlsplit

import av

from frcnn.video.stream_errors import FAILURES, StreamError
from frcnn.video.streams import TIMEOUT

_BLOCK_BYTES = 1 << 16
_BOX_HEADER_BYTES = 8
_MAX_HEAD_BYTES = 1 << 22
_RETRY_PAUSES = (0.1, 0.5)
_LINK = re.compile(r'^[^#\s].*|(?<=URI=")[^"]+', re.MULTILINE)


class Client:
    def __init__(self, context: ssl.SSLContext) -> None:
        self._opener = urllib.request.build_opener(
            urllib.request.HTTPSHandler(context=context), urllib.request.HTTPCookieProcessor(), _Login()
        )

    def get(self, url: str, byte_range: str | None = None) -> HTTPResponse:
        if urlsplit(url).scheme not in ("http", "https", "data"):
            raise StreamError("its playlist names something that is not on the web")
        headers = {"User-Agent": "frcnn"} | ({"Range": f"bytes={byte_range}"} if byte_range else {})
        request = urllib.request.Request(quote(url, safe=punctuation), headers=headers)
        return self._opener.open(request, timeout=TIMEOUT)


class _Login(urllib.request.BaseHandler):
    """Gives the login in an address to that server alone, and once. urllib's own handlers try six times."""

    handler_order = 100  # before the address is used

    def __init__(self) -> None:
        self._logins: dict[tuple[str, str], tuple[str, str]] = {}

    def http_request(self, request: urllib.request.Request) -> urllib.request.Request:
        parts = urlsplit(request.full_url)
        if parts.username is not None:
            request.full_url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
            server = urlsplit(request.full_url)[:2]
            self._logins[server] = unquote(parts.username), unquote(parts.password or "")
        return request

    https_request = http_request

    def http_error_401(
        self, request: urllib.request.Request, response: IO[bytes], _code: int, _why: str, headers: Message
    ) -> HTTPResponse | None:
        login = self._logins.get(urlsplit(request.full_url)[:2])
        if not login or request.has_header("Authorization"):
            return None
        challenges = [text.partition(" ") for text in headers.get_all("WWW-Authenticate", [])]
        # urllib computes only the usual digest, MD5.
        digests = [
            rest for scheme, _, rest in challenges if scheme.lower() == "digest" and "SHA-" not in rest
        ]
        if digests:
            answer = f"Digest {_digest(request, digests[0], login)}"
        elif any(scheme.lower() == "basic" for scheme, _, _ in challenges):
            answer = f"Basic {b64encode(':'.join(login).encode()).decode()}"
        else:
            return None
        response.close()
        request.add_unredirected_header("Authorization", answer)
        return self.parent.open(request, timeout=TIMEOUT)


def _digest(request: urllib.request.Request, challenge: str, login: tuple[str, str]) -> str | None:
    passwords = urllib.request.HTTPPasswordMgrWithDefaultRealm()
    passwords.add_password(None, request.full_url, *login)
    fields = urllib.request.parse_keqv_list(list(filter(None, urllib.request.parse_http_list(challenge))))
    return urllib.request.HTTPDigestAuthHandler(passwords).get_authorization(request, fields)


class Body:
    """A response as a file for FFmpeg. After a break it asks again, and goes on if the content is the same.

    PyAV prints an error that is raised in its callback, so `read` keeps it in `error`, and ends the file.
    """

    def __init__(self, client: Client, url: str) -> None:
        self._client = client
        self._url = url
        self._response = client.get(url, "0-")
        self._has_ranges = self._response.status == 206
        self._received = 0  # where in the file the response has got to
        self._checksum = 0
        self._position = 0
        self._head = b""
        self.error: BaseException | None = None
        # A server may send less of a range than it is asked for.
        total = self._response.headers.get("Content-Range", "").rpartition("/")[2]
        self.length = int(total) if total.isdecimal() else self._response.length
        # Multipart JPEG is how a camera replaces one picture by the next.
        self.is_multipart = self._response.headers.get_content_maintype() == "multipart"
        self.is_live = self.is_multipart
        self.is_finite = bool(self.length) and not self.is_live

    def close(self) -> None:
        self._response.close()

    def seekable(self) -> bool:
        return self._has_ranges and self.is_finite

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = SEEK_SET) -> int:
        origins = {SEEK_SET: 0, SEEK_CUR: self._position, SEEK_END: self.length or 0}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int) -> bytes:
        try:
            data = b"" if self.error else self._head[self._position :][:size] or self._read_on(size)
        except BaseException as error:  # such as Ctrl-C
            self.error = error
            return b""
        self._position += len(data)
        return data

    def peek(self, size: int) -> bytes:
        """The first bytes, which `read` will give all the same."""
        while len(self._head) < size and (more := self._receive(size - len(self._head))):
            self._head += more
        return self._head[:size]

    def must_be_downloaded(self) -> bool:
        """An MP4 whose frames come before their index cannot be read in one pass."""
        if self.seekable() or self.peek(_BOX_HEADER_BYTES)[4:] not in (b"ftyp", b"wide", b"mdat"):
            return False
        start = 0
        while start < _MAX_HEAD_BYTES:
            header = self.peek(start + _BOX_HEADER_BYTES)[start:]
            if header[4:] in (b"moov", b"mdat", b""):
                return header[4:] == b"mdat"
            start += max(int.from_bytes(header[:4]), _BOX_HEADER_BYTES)
        return True

    def download(self) -> IO[bytes]:
        self.is_finite = True
        file = tempfile.TemporaryFile()  # noqa: SIM115
        file.writelines(iter(lambda: self.read(_BLOCK_BYTES), b""))
        file.seek(0)
        return file

    def _read_on(self, size: int) -> bytes:
        if self.seekable() and self._position >= (self.length or 0):
            return b""
        if self._position != self._received:
            self._ask_again()
        try:
            return self._receive(size)
        except FAILURES:
            if self.is_live:
                raise
        self._ask_again()
        return self._receive(size)

    def _receive(self, size: int) -> bytes:
        data = self._response.read1(size)
        if not data and self.is_finite and self._received < (self.length or 0):
            raise IncompleteRead(b"")
        self._received += len(data)
        self._checksum = zlib.crc32(data, self._checksum)
        return data

    def _ask_again(self) -> None:
        self.close()
        self._response = self._client.get(self._url, f"{self._position}-" if self.seekable() else None)
        if self._response.status == 206:
            self._received = self._position
            return
        expected = self._checksum
        self._received = 0
        self._checksum = 0
        while self._received < self._position:
            if not self._receive(min(self._position - self._received, _BLOCK_BYTES)):
                break
        if self._checksum != expected:
            raise StreamError("the connection broke")
        self.is_finite = True  # a live stream does not begin again


class Segments:
    """Fetches the parts of HLS for FFmpeg. Like `Body`, it keeps an error, and gives an empty file."""

    def __init__(self, client: Client) -> None:
        self.error: BaseException | None = None
        self.is_broken = False
        """A segment is missing. FFmpeg would go on to the next in silence."""
        self.is_closed = False
        """A playlist has said that nothing will be added to it."""
        self._client = client
        self._playlists: set[str] = set()  # which their addresses do not tell from segments

    def fetch(self, url: str, _flags: int, options: dict[str, str]) -> BytesIO:
        try:
            if not self.is_broken:
                return BytesIO(self._content(url, options))
        except BaseException as error:  # such as Ctrl-C
            self.error = error
            # A stream plays without one of its variants.
            self.is_broken = not (isinstance(error, FAILURES) and url in self._playlists)
        return BytesIO()

    def _content(self, url: str, options: dict[str, str]) -> bytes:
        if url.startswith(("crypto+", "crypto:")):
            return _decrypted(self._content(url[len("crypto+") :], options), options["key"], options["iv"])
        for pause in _RETRY_PAUSES:
            with suppress(*FAILURES):
                return self._download(url, options)
            time.sleep(pause)
        return self._download(url, options)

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
        playlist = _LINK.sub(lambda link: urljoin(response.url, link[0].strip()), playlist)
        self._playlists.add(url)
        self.is_closed |= "#EXT-X-ENDLIST" in playlist
        if "#EXT-X-STREAM-INF" in playlist:  # it lists variants, and no segments
            self._playlists.update(_LINK.findall(playlist))
        return playlist.encode()


def _decrypted(segment: bytes, key: str, iv: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "segment")
        path.write_bytes(segment)
        with av.open(f"crypto:{path}", format="data", options={"key": key, "iv": iv}) as container:
            return b"".join(map(bytes, container.demux()))
