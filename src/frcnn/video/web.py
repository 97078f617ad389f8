"""HTTP for videos. FFmpeg's own checks no certificate of an HLS segment, and takes a break for an end."""

import ssl
import tempfile
import urllib.request
import zlib
from base64 import b64encode
from email.message import Message
from http.client import HTTPResponse, IncompleteRead
from io import SEEK_CUR, SEEK_END, SEEK_SET
from string import punctuation
from typing import IO
from urllib.parse import quote, unquote, urlsplit

from frcnn.video.stream_errors import FAILURES, StreamError, explained
from frcnn.video.streams import TIMEOUT

_BLOCK_BYTES = 1 << 16
_BOX_HEADER_BYTES = 8
_MAX_HEAD_BYTES = 1 << 22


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
            self._logins[urlsplit(request.full_url)[:2]] = (
                unquote(parts.username),
                unquote(parts.password or ""),
            )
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
            self.error = explained(error) if isinstance(error, FAILURES) else error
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
        self._received = self._checksum = 0
        while self._received < self._position:
            if not self._receive(min(self._position - self._received, _BLOCK_BYTES)):
                break
        if self._checksum != expected:
            raise StreamError("the connection broke")
        self.is_finite = True  # a live stream does not begin again
