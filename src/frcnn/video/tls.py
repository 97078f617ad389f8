"""Which servers a stream may come from.

FFmpeg checks a certificate, but cannot say what is wrong with it, nor accept a camera's own at any address.
"""

import socket
import ssl
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import certifi

from frcnn.utils.errors import SettingError
from frcnn.video.streams import TIMEOUT

_PORTS = {"https": 443, "rtmps": 443, "rtsps": 322}


class Trust:
    """The system's authorities, or else only the certificates in the user's file.

    A camera's own certificate seldom names the address at which it is reached. If the server shows the very
    certificate that is in the file, that proves who it is, and its name is not compared with the address.
    """

    def __init__(self, address: str, certificate: Path | None) -> None:
        self._address = address
        self._certificate = certificate
        # The FFmpeg in PyAV's wheels looks for the authorities only where Red Hat keeps them.
        self._file = Path(certificate or ssl.get_default_verify_paths().cafile or certifi.where())
        self._pinned: str | None = None
        self._pinned_name: str | None = None
        if certificate:
            self.context()  # which refuses a file that FFmpeg would pass over

    def ffmpeg_options(self) -> dict[str, str]:
        options = {"tls_verify": "1", "ca_file": str(self._file)}
        return options | {"verifyhost": self._pinned_name} if self._pinned_name else options

    def context(self) -> ssl.SSLContext:
        """The same checks for the connections that Python makes."""
        if not self._certificate:
            return _system_context(self._file)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        if self._pinned:
            context.load_verify_locations(cadata=self._pinned)
            context.check_hostname = False
            return context
        try:
            context.load_verify_locations(self._file)
        except OSError as error:
            cause = "it is not in PEM format" if isinstance(error, ssl.SSLError) else error.strerror
            raise SettingError(f"{self._file} cannot be read as a certificate: {cause}") from None
        return context

    def handshake(self, context: ssl.SSLContext) -> ssl.SSLSocket:
        """Connect to the server, and send it nothing."""
        parts = urlsplit(self._address)
        if parts.scheme not in _PORTS:
            raise ValueError("the address is not that of a TLS server")
        with socket.create_connection((parts.hostname, parts.port or _PORTS[parts.scheme]), TIMEOUT) as plain:
            return context.wrap_socket(plain, server_hostname=parts.hostname)

    def pin(self) -> bool:
        """If the server shows the user's very certificate, expect the name that is in it, and return True."""
        if not self._certificate:
            return False
        context = self.context()
        context.check_hostname = False
        with suppress(OSError, ValueError), self.handshake(context) as connection:
            pem = ssl.DER_cert_to_PEM_cert(connection.getpeercert(binary_form=True) or b"")
            if b"".join(pem.encode().split()) in b"".join(self._file.read_bytes().split()):
                self._pinned = pem
                self._pinned_name = _first_name(connection.getpeercert() or {})
        return self._pinned is not None


@cache
def _system_context(authorities: Path) -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.load_verify_locations(authorities)
    return context


def _first_name(certificate: dict[str, Any]) -> str | None:
    names = [name for kind, name in certificate.get("subjectAltName", ()) if kind in ("DNS", "IP Address")]
    names += [name for part in certificate["subject"] for kind, name in part if kind == "commonName"]
    return names[0] if names else None
