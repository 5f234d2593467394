"""Failures, in OpenAI's error envelope."""

import msgspec
from starlette.responses import Response


class ApiError(Exception):
    """Ends a request with an error. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code

    def envelope(self) -> bytes:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return msgspec.json.encode({"error": error})

    def response(self) -> Response:
        headers = {"Retry-After": "5"} if self.status == 503 else None
        return Response(self.envelope(), self.status, headers, media_type="application/json")


def engine_failed(reason: object) -> ApiError:
    return ApiError(f"The engine has stopped: {reason}", status=503, code="engine_failed")


def server_failed() -> ApiError:
    return ApiError("The server failed on this request. Its log has the cause.", status=500)
