"""Exit codes, as docs/cli.md lists them."""

from graphlathe.errors import GraphlatheError

FAILED = 1
USAGE = 2
THRESHOLD_MISSED = 3

# By error code, so that a job fails with the same exit code locally and on a server.
_BY_ERROR = {
    "invalid_options": USAGE,
    "invalid_request": USAGE,
    "invalid_program": 4,
    "limit_exceeded": 5,
    "unsupported": 6,
    "verification_failed": 7,
}


def exit_code(error: GraphlatheError) -> int:
    return _BY_ERROR.get(error.code, FAILED)
