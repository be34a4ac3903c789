"""The service's refusals. Each knows its HTTP status, so that the store can raise them."""

from typing import ClassVar

from graphlathe.errors import GraphlatheError


class Refusal(GraphlatheError):
    status: ClassVar[int]
    headers: ClassVar[dict[str, str]] = {}


class Unauthorized(Refusal):
    """The key is missing, unknown or revoked."""

    status, code = 401, "unauthorized"
    headers: ClassVar = {"WWW-Authenticate": "Bearer"}


class Forbidden(Refusal):
    """The key is read-only, or a signed-in browser sent the request from another site."""

    status, code = 403, "forbidden"


class NotFound(Refusal):
    """This project has nothing with that id."""

    status, code = 404, "not_found"


class Conflict(Refusal):
    """The request does not fit the present state."""

    status, code = 409, "conflict"


class OutOfStep(Conflict):
    """The upload is at another offset, or another request is writing to it."""

    code = "upload_out_of_step"


class Expired(Refusal):
    """The retention period has removed the file."""

    status, code = 410, "expired"


class TooLarge(Refusal):
    """The request is past a stated limit, which the message names."""

    status, code = 413, "limit_exceeded"


class OverQuota(TooLarge):
    """The project has used up its storage quota."""


class BadRange(Refusal):
    """The range starts past the end of the file."""

    status, code = 416, "bad_range"


class InvalidRequest(Refusal):
    """A parameter, an option or the uploaded file is not valid."""

    status, code = 422, "invalid_request"


class ChecksumMismatch(InvalidRequest):
    """The bytes that arrived are not the bytes that were sent."""

    code = "checksum_mismatch"


class RateLimited(Refusal):
    """The key is past its request rate, or the project's queue is full."""

    status, code = 429, "rate_limited"
    headers: ClassVar = {"Retry-After": "1"}


class QueueFull(RateLimited):
    code = "queue_full"
    headers: ClassVar = {"Retry-After": "30"}


class Unavailable(Refusal):
    """The database or the artifact store cannot be reached. Try again."""

    status, code = 503, "unavailable"
    headers: ClassVar = {"Retry-After": "2"}


class NotReady(Unavailable):
    """A disk is full, or the database or the artifact store cannot be reached."""

    code = "storage_full"


class StorageFull(Refusal):
    """There is no room left to store the file."""

    status, code = 507, "storage_full"
