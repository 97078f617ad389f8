"""Why a connection failed, in words that never hold its address, and how long it is worth trying again."""

import math
import ssl
from http.client import HTTPException, IncompleteRead, RemoteDisconnected, responses
from urllib.error import HTTPError, URLError

import av

from frcnn.utils.errors import ImageError
from frcnn.video.streams import TIMEOUT

# Cameras lock an account after a few wrong logins. A relay answers 404 while its camera restarts.
DENIAL_SECONDS = 5.0
REFUSAL_SECONDS = 30.0

_DENIALS = (av.HTTPUnauthorizedError, av.HTTPForbiddenError, av.error.PermissionError)
# An RTMP server's refusal reaches us as an unknown error.
_REFUSALS = (av.HTTPBadRequestError, av.HTTPNotFoundError, av.HTTPOtherClientError, av.error.UnknownError)


class StreamError(ImageError):
    def __init__(self, cause: str, patience: float = math.inf) -> None:
        super().__init__(cause)
        self.patience = patience
        """The seconds for which it may last. An outage may end at any time, unlike a refusal."""


FAILURES = (StreamError, av.FFmpegError, OSError, HTTPException, ValueError)  # the last for a bad address


def explained(error: BaseException) -> StreamError:
    """Raise the result `from None`, since the error itself may hold the address."""
    if isinstance(error, StreamError):
        return error
    if isinstance(error, IncompleteRead | RemoteDisconnected):
        return StreamError("the connection broke")
    if isinstance(error, av.ExitError | TimeoutError):
        return StreamError(f"nothing came for {TIMEOUT:g} seconds")
    if isinstance(error, _DENIALS):
        return StreamError(str(error.strerror), DENIAL_SECONDS)
    if isinstance(error, _REFUSALS):
        return StreamError(str(error.strerror), REFUSAL_SECONDS)
    if isinstance(error, HTTPError):
        cause = f"Server returned {error.code} {responses.get(error.code, '')}"
        if error.code == 429 or error.code >= 500:
            return StreamError(cause)
        return StreamError(cause, DENIAL_SECONDS if error.code in (401, 403) else REFUSAL_SECONDS)
    if isinstance(error, URLError) and isinstance(error.reason, BaseException):
        return explained(error.reason)
    if isinstance(error, ssl.SSLCertVerificationError):
        return StreamError(
            f"its certificate is not trusted: {error.verify_message.rstrip('.')}; "
            "if it is a camera's own, give a copy of it with --certificate",
            DENIAL_SECONDS,
        )
    return StreamError(getattr(error, "strerror", None) or "the address or the answer is malformed")


def is_untrusted(error: Exception) -> bool:
    cause = error.reason if isinstance(error, URLError) else error
    return isinstance(cause, ssl.SSLCertVerificationError)
