"""What an error of a storage client means, and whether a second try could help.

The text of an error can hold a password, a key id or a signed URL, and a server can say anything.
So a cause is made only of our own words, a status, an errno or the name of an exception's class.
"""

import errno
import os
import socket
import ssl
from collections.abc import Iterator
from typing import NamedTuple

from identity.cache.shared.transport.storage import Unreachable


class StatusError(Exception):
    """A server's answer that reports a failure. `code` is S3's name for it."""

    def __init__(self, status: int, code: str = "") -> None:
        self.status, self.code = status, code


class Fault(NamedTuple):
    cause: str
    transient: bool = False


NOT_STORAGE = "its answer is not that of a storage server"

_DENIED = Fault("access denied")
_THROTTLED = Fault("throttled", transient=True)
_TIMED_OUT = Fault("timed out", transient=True)
_BROKEN = Fault("the connection broke before the answer was complete", transient=True)
_ELSEWHERE = Fault("redirected, so the endpoint or the region is wrong")

_BY_CODE = {
    "AccessDenied": _DENIED,
    "AuthorizationHeaderMalformed": Fault("the region or the access key id is wrong"),
    "ExpiredToken": Fault("the credentials have expired"),
    "InvalidAccessKeyId": Fault("the access key id is unknown"),
    "InvalidToken": Fault("the session token is wrong"),
    "NoSuchBucket": Fault("no such bucket"),
    "RequestTimeTooSkewed": Fault("this machine's clock is wrong"),
    "RequestTimeout": _TIMED_OUT,
    "SignatureDoesNotMatch": Fault("wrong secret key"),
    "SlowDown": _THROTTLED,
    "Throttling": _THROTTLED,
    "XAmzContentSHA256Mismatch": Fault("the data was damaged on its way", transient=True),
}
_BY_STATUS = {
    **dict.fromkeys((301, 302, 303, 307, 308), _ELSEWHERE),
    **dict.fromkeys((500, 502), Fault("the server failed", transient=True)),
    **dict.fromkeys((408, 504), _TIMED_OUT),
    401: Fault("access denied, as the credentials are missing or wrong"),
    403: _DENIED,
    404: Fault("no such bucket"),  # A missing object is no fault, and does not get here.
    429: _THROTTLED,
    503: Fault("throttled or unavailable", transient=True),
}
_TRANSIENT_ERRNOS = (errno.ECONNREFUSED, errno.ECONNRESET, errno.EPIPE, errno.ETIMEDOUT)
# These classes go by name, since botocore, aiohttp and google-auth may not be installed.
_BY_CLASS = {
    "ClientConnectionResetError": _BROKEN,
    "ClientPayloadError": _BROKEN,
    "ServerDisconnectedError": _BROKEN,
    "DefaultCredentialsError": Fault("the file of credentials is missing or cannot be used"),
    "NoCredentialsError": Fault("no credentials were found"),
    "PartialCredentialsError": Fault("the credentials are incomplete"),
    "ProfileNotFound": Fault("no such AWS profile"),
    "RefreshError": Fault("no access token was granted for the credentials"),
    **dict.fromkeys(
        ("ResponseParserError", "ClientResponseError", "JSONDecodeError"),
        Fault(NOT_STORAGE),
    ),
}


def explain(error: BaseException) -> Fault:
    """Clients wrap errors in vaguer ones, so this looks along the chain for one that it knows."""
    return next(filter(None, map(_known, _chain(error))), Fault(type(error).__name__))


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _known(error: BaseException) -> Fault | None:
    match error:
        case Unreachable():
            return Fault(str(error))
        case StatusError(code=code) if code in _BY_CODE:
            return Fault(f"{_BY_CODE[code].cause}: {code}", _BY_CODE[code].transient)
        case StatusError(status=status):
            cause, transient = _BY_STATUS.get(status, Fault("the request was rejected"))
            return Fault(f"{cause}: HTTP {status}", transient)
        case ssl.SSLCertVerificationError():
            return Fault("its TLS certificate is not trusted")
        case ssl.SSLError():
            return Fault("the TLS connection failed")
        case socket.gaierror():
            return Fault("its host name cannot be resolved", error.errno == socket.EAI_AGAIN)
        case TimeoutError(errno=None):
            return _TIMED_OUT
        # A wrapper copies the number of a TLS or DNS error, which is no errno.
        case OSError(errno=int(number), __cause__=None):
            return Fault(os.strerror(number), number in _TRANSIENT_ERRNOS)
    return _BY_CLASS.get(type(error).__name__)
