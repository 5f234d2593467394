"""Failures, in OpenAI's error envelope."""

import math
from typing import Literal

import msgspec
from starlette.responses import Response


class Failure(msgspec.Struct):
    message: str
    type: Literal["invalid_request_error", "server_error"]
    param: str | None
    code: str | None


class Envelope(msgspec.Struct):
    error: Failure


class ApiError(Exception):
    """Ends a request with an error. `param` names the field at fault."""

    def __init__(
        self,
        message: str,
        param: str | None = None,
        *,
        status: int = 400,
        code: str | None = None,
        retry_after: int = 5,
    ) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code
        self.retry_after = retry_after  # seconds, sent with a 503

    def envelope(self) -> bytes:
        error = Failure(
            str(self), "invalid_request_error" if self.status < 500 else "server_error", self.param, self.code
        )
        return msgspec.json.encode(Envelope(error))

    def response(self) -> Response:
        headers = {}
        if self.status == 401:
            headers["WWW-Authenticate"] = "Bearer"
        if self.status == 503:
            headers["Retry-After"] = str(self.retry_after)
        if self.code == "draining":
            headers["Connection"] = "close"  # so that the retry can reach another replica
        return Response(self.envelope(), self.status, headers, media_type="application/json")


def engine_failed(reason: object) -> ApiError:
    return ApiError(f"The engine has stopped: {reason}", status=503, code="engine_failed")


def too_late(reason: str, late: float) -> ApiError:
    message = f"The server cannot meet its --ttft-slo-ms for this request. {reason}"
    return ApiError(message, status=503, code="ttft_slo", retry_after=min(math.ceil(late), 60))


def server_failed() -> ApiError:
    return ApiError("The server failed on this request. Its log has the cause.", status=500)
