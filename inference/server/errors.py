"""Errors in OpenAI's form."""

from starlette.responses import JSONResponse

from ...common.errors import UserError, first_line
from ...common.limits import TooManyTokensError
from ...common.trees import Json

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self._param, self._code = status, param, code

    @classmethod
    def of(cls, error: BaseException) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, UserError):
            is_long = isinstance(error, TooManyTokensError)
            return cls(400, str(error), code="context_length_exceeded" if is_long else None)
        return cls(500, f"The server failed: {first_line(error)}")

    @property
    def body(self) -> Json:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {
            "error": {"message": str(self), "type": kind, "param": self._param, "code": self._code}
        }

    def response(self) -> JSONResponse:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
        return JSONResponse(self.body, self.status, headers.get(self.status))
