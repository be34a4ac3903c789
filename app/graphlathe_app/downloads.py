"""Streams a stored object, whole or by range."""

import base64
import re
from urllib.parse import quote

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from graphlathe_app.error_responses import documented, respond
from graphlathe_app.errors import BadRange
from graphlathe_app.store.artifacts import Artifacts, checksum

_BYTES = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
RESPONSES = documented(BadRange) | {
    200: {"description": "The file. Its `ETag` is its SHA-256.", "content": _BYTES},
    206: {"description": "The part that `Range` asked for.", "content": _BYTES},
}


def send(request: Request, artifacts: Artifacts, key: str, size: int, name: str) -> Response:
    sha256 = checksum(key)
    plain_name = re.sub(r"[^A-Za-z0-9._-]", "_", name)
    headers = {
        "ETag": f'"{sha256}"',
        "Repr-Digest": f"sha-256=:{base64.b64encode(bytes.fromhex(sha256)).decode()}:",
        "Accept-Ranges": "bytes",
        "Content-Disposition": (
            f"attachment; filename=\"{plain_name}\"; filename*=UTF-8''{quote(name, safe='')}"
        ),
    }
    unchanged = request.headers.get("if-range", headers["ETag"]) == headers["ETag"]
    span = _span(request.headers.get("range", ""), size) if unchanged else None
    start, end = span or (0, size)
    if span and start >= end:
        message = f"The range lies outside the file's {size} bytes."
        return respond(416, BadRange.code, message, {"Content-Range": f"bytes */{size}"})
    if span:
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
    headers["Content-Length"] = str(end - start)
    return StreamingResponse(
        artifacts.stream(key, span), 206 if span else 200, headers, "application/octet-stream"
    )


def _span(header: str, size: int) -> tuple[int, int] | None:
    """HTTP lets a server ignore a range that it does not understand, such as a list of them."""
    found = re.fullmatch(r"bytes=([0-9]{0,20})-([0-9]{0,20})", header.strip())
    if not found or found.groups() == ("", ""):
        return None
    first, last = found.groups()
    if not first:
        return max(size - int(last), 0), size
    return int(first), min(int(last) + 1, size) if last else size
