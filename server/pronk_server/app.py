"""The routes. Whatever can take long runs in a thread, to keep the event loop free."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from msgspec.json import encode
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from pronk_engine.grammar import compilers
from pronk_server import edge, openapi
from pronk_server.admission import Admission
from pronk_server.auth import ApiKeys
from pronk_server.chat import ChatJob
from pronk_server.chat_schema import ChatBody
from pronk_server.completions import CompletionJob
from pronk_server.errors import ApiError, engine_failed, server_failed
from pronk_server.job import Job
from pronk_server.options import ServerOptions
from pronk_server.replies import reply
from pronk_server.schema import CompletionBody, DetokenizeBody, GenerationBody, TokenizeBody
from pronk_server.service import Service

# The bytes of a body that take about a millisecond to make a job of. A chat must also be rendered and tokenized.
SMALL_CHAT, SMALL_IDS = 2**11, 2**17

B = TypeVar("B", bound=GenerationBody)


class App:
    """The ASGI application. It answers 503 until it is given a `service`, and again once it is `draining`."""

    def __init__(self, options: ServerOptions | None = None) -> None:
        options = options or ServerOptions()
        self.service: Service | None = None
        self.draining = False
        self._admission = Admission(options)
        self._slo = None if options.ttft_slo_ms is None else options.ttft_slo_ms / 1e3
        api = FastAPI(openapi_url=None)
        for kind in (ApiError, HTTPException, Exception):
            api.add_exception_handler(kind, self._fail)
        # Plain routes skip FastAPI's search for dependencies, which the first token would wait for.
        api.add_route("/v1/chat/completions", partial(self._generate, ChatBody, ChatJob, SMALL_CHAT), ["POST"])
        api.add_route("/v1/completions", partial(self._generate, CompletionBody, CompletionJob, SMALL_IDS), ["POST"])
        api.get("/v1/models")(self._models)
        api.get("/health")(self._health)
        api.get("/metrics")(self._metrics)
        api.post("/tokenize")(self._tokenize)
        api.post("/detokenize")(self._detokenize)
        api.get("/openapi.json")(self._openapi)
        self._handle: ASGIApp = partial(edge.handle, api, ApiKeys(options.api_keys))
        if options.allowed_origins:
            # Outermost, since a browser's preflight carries no key, and a page must be able to read its 401.
            self._handle = CORSMiddleware(
                self._handle,
                allow_origins=options.allowed_origins,
                allow_methods=("GET", "POST"),
                allow_headers=("*",),
                expose_headers=("X-Request-Id", "Retry-After"),
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._handle(scope, receive, send)

    @property
    def busy(self) -> bool:
        """Whether a request to generate is open."""
        return self._admission.busy

    def _ready(self) -> Service:
        service = self._loaded()
        if self.draining:
            raise ApiError("The server is stopping.", status=503, code="draining", retry_after=1)
        return service

    def _loaded(self) -> Service:
        if self.service is None:
            raise ApiError("The model is still loading.", status=503, code="starting")
        if self.service.engine.failure is not None:
            raise engine_failed(self.service.engine.failure)
        return self.service

    async def _generate(
        self, kind: type[B], make: Callable[[Service, B], Job], small_bytes: int, request: Request
    ) -> Response:
        """Going to a thread and back can take a millisecond, so a job that takes no longer is made on the loop."""
        arrival: edge.Arrival = request.state.arrival
        service, raw = self._ready(), arrival.body
        self._admission.reserve(service.engine.capacity.max_num_seqs)
        small = len(raw) <= small_bytes
        body = service.parse(raw, kind) if small else await asyncio.to_thread(service.parse, raw, kind)
        if small and body.is_plain:
            job = make(service, body)
        else:
            # Schemas wait for threads of their own, so that slow ones hold up no other kind of request.
            threads = compilers() if body.has_schemas else None
            job = await asyncio.get_running_loop().run_in_executor(threads, make, service, body)
        self._admission.admit(job)
        return await reply(job, arrival, None if self._slo is None else arrival.time + self._slo)

    async def _fail(self, request: Request, error: Exception) -> Response:
        if isinstance(error, ApiError) and self.service and error.code in self.service.metrics.refused:
            self.service.metrics.refused[error.code].inc()
        return _error_response(request, error)

    async def _models(self) -> Response:
        service = self._ready()
        model = {"object": "model", "created": service.created, "owned_by": "pronk"}
        # `vllm bench serve` loads its tokenizer from `root` when it is given no model.
        extensions = {"root": service.config.model, "max_model_len": service.engine.capacity.max_model_len}
        return _json({"object": "list", "data": [{"id": name} | model | extensions for name in service.names]})

    async def _health(self) -> Response:
        self._ready()
        return Response()

    async def _metrics(self) -> Response:
        return Response(self._loaded().metrics.render(), media_type=CONTENT_TYPE_LATEST)

    def _openapi(self) -> Response:
        return _json(openapi.document(self._ready().names))

    def _tokenize(self, request: Request) -> Response:
        service = self._ready()
        body = service.parse(request.state.arrival.body, TokenizeBody)
        special = body.add_special_tokens is not False
        tokens = service.tokenizer_for("prompt").encode(body.prompt, add_special_tokens=special)
        return _json({"tokens": tokens, "count": len(tokens), "max_model_len": service.engine.capacity.max_model_len})

    def _detokenize(self, request: Request) -> Response:
        service = self._ready()
        tokens = service.parse(request.state.arrival.body, DetokenizeBody).tokens
        tokenizer = service.tokenizer_for("tokens")
        size = service.engine.capacity.vocab_size
        if (highest := max(tokens, default=0)) >= size and highest not in tokenizer.ids:
            raise ApiError(f"The token id {highest} is outside the vocabulary of {size}.", "tokens")
        return _json({"prompt": tokenizer.decode(tokens)})


def _json(content: object) -> Response:
    return Response(encode(content), media_type="application/json")


def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error.response()
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path']:.200}"
        response = ApiError(message, status=error.status_code).response()
        response.headers.update(error.headers or {})
        return response
    return server_failed().response()
