"""The server's OpenAPI document. Its request schemas come from the types that requests are decoded with."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import msgspec

from pronk_server.auth import OPEN_PATHS
from pronk_server.chat_schema import ChatBody
from pronk_server.errors import Envelope
from pronk_server.schema import CompletionBody, DetokenizeBody, TokenizeBody

_REFERENCE = "#/components/schemas/{name}"
_JSON: dict[str, Any] = {"application/json": {"schema": {"type": "object"}}}
_JSON_OR_EVENTS: dict[str, Any] = _JSON | {"text/event-stream": {}}

# Each route's summary, its body (with none, it is a GET), an example of that, and what a 200 holds.
_ROUTES: dict[str, tuple[str, type | None, object, dict[str, Any]]] = {
    "/v1/chat/completions": (
        "Write the assistant's next message",
        ChatBody,
        {"messages": [{"role": "user", "content": "Hello"}]},
        _JSON_OR_EVENTS,
    ),
    "/v1/completions": ("Continue prompts", CompletionBody, {"prompt": "Once upon a time"}, _JSON_OR_EVENTS),
    "/tokenize": ("Turn text into token ids", TokenizeBody, {"prompt": "Hello"}, _JSON),
    "/detokenize": ("Turn token ids into text", DetokenizeBody, {"tokens": [100, 101]}, _JSON),
    "/v1/models": ("List the model's names", None, None, _JSON),
    "/health": ("Answer 200 while the engine can generate", None, None, {}),
    "/metrics": ("Report metrics to Prometheus", None, None, {"text/plain": {}}),
    "/openapi.json": ("Describe the API", None, None, _JSON),
}
_ERRORS = {
    "400": "The request is not valid, or is too long for the context.",
    "401": "The API key is missing or wrong.",
    "404": "The model is not served here.",
    "413": "The body is too large.",
    "500": "The server failed on this request.",
    "503": "The model is loading, the queue is full or the engine has failed. Retry-After says when to try again.",
}


def document(model_names: Sequence[str]) -> dict[str, Any]:
    bodies = [body for _, body, _, _ in _ROUTES.values() if body]
    _, schemas = msgspec.json.schema_components([*bodies, Envelope], ref_template=_REFERENCE)
    for body in bodies:
        schemas[body.__name__]["properties"]["model"] = {"enum": [*model_names, None]}
    bearer = {"type": "http", "scheme": "bearer", "description": "Needed if the server was given --api-key."}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Pronk", "version": version("pronk"), "description": "Replies have OpenAI's shapes."},
        "paths": {path: _path_item(path) for path in _ROUTES},
        "components": {"schemas": schemas, "securitySchemes": {"bearer": bearer}},
    }


def _path_item(path: str) -> dict[str, Any]:
    summary, body, example, content = _ROUTES[path]
    errors = {status: {"description": meaning, "content": _content(Envelope)} for status, meaning in _ERRORS.items()}
    operation = {
        "summary": summary,
        "security": [] if path in OPEN_PATHS else [{"bearer": []}],
        "responses": {"200": {"description": "Success.", "content": content}} | errors,
    }
    if body is None:
        return {"get": operation}
    return {"post": operation | {"requestBody": {"required": True, "content": _content(body, example=example)}}}


def _content(kind: type, **further: object) -> dict[str, Any]:
    return {"application/json": {"schema": {"$ref": _REFERENCE.format(name=kind.__name__)}, **further}}
