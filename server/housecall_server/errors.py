"""The errors with which the server rejects a request. The client sees the message."""


class HttpError(Exception):
    """A rejected request. `registry_code` is the error's code in the OCI distribution protocol."""

    status_code = 400
    registry_code = "UNSUPPORTED"

    def __init__(self, message: str, *, registry_code: str | None = None) -> None:
        super().__init__(message)
        if registry_code:
            self.registry_code = registry_code


class UnauthorizedError(HttpError):
    status_code = 401
    registry_code = "UNAUTHORIZED"


class ForbiddenError(HttpError):
    status_code = 403
    registry_code = "DENIED"


class NotFoundError(HttpError):
    status_code = 404


class UploadTimeoutError(HttpError):
    status_code = 408


class ConflictError(HttpError):
    status_code = 409


class ContentTooLargeError(HttpError):
    status_code = 413
    registry_code = "SIZE_INVALID"


class UploadRangeError(HttpError):
    status_code = 416
    registry_code = "BLOB_UPLOAD_INVALID"


class InvalidRequestError(HttpError):
    status_code = 422


class QuotaExceededError(HttpError):
    status_code = 429
