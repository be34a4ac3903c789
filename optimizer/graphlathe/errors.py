"""Every error that Graphlathe raises on purpose. Messages are written for the user."""


class GraphlatheError(Exception):
    """The root of the tree. `code` is the stable name that the REST API reports."""

    code = "error"


class InvalidProgram(GraphlatheError):
    """The file is not a `torch.export` program that can be loaded safely and run."""

    code = "invalid_program"


class InvalidOptions(GraphlatheError):
    """An option, or the inputs given with it, does not fit this program."""

    code = "invalid_options"


class LimitExceeded(GraphlatheError):
    """The input is past a stated limit."""

    code = "limit_exceeded"


class Unsupported(GraphlatheError):
    """This machine lacks a device, compiler, operator or package that the work needs."""

    code = "unsupported"


class VerificationFailed(GraphlatheError):
    """No result could be shown to match the upload, so none is delivered."""

    code = "verification_failed"


class ServiceError(GraphlatheError):
    """The service refused a request, could not be reached, or failed a job."""

    def __init__(self, message: str, code: str = "service_error", status: int | None = None):
        super().__init__(message)
        self.code = code
        self.status = status
