"""Bearer keys."""

import hashlib
import hmac
import os
from collections.abc import Iterable

from starlette.datastructures import Headers

from pronk_server.errors import ApiError

OPEN_PATHS = ("/health", "/metrics")  # probes and scrapers have no key


class ApiKeys:
    """With any key at all, every other path needs one, whether or not a route serves it."""

    def __init__(self, keys: Iterable[str]) -> None:
        # Digests are all of one length, so the time to compare them does not give away a key's.
        self._digests = [hashlib.sha256(os.fsencode(key)).digest() for key in keys]

    def check(self, path: str, headers: Headers) -> None:
        if not self._digests or path in OPEN_PATHS:
            return
        scheme, _, key = headers.get("authorization", "").encode("latin-1").partition(b" ")
        given = hashlib.sha256(key.strip()).digest()
        matches = sum(hmac.compare_digest(given, digest) for digest in self._digests)  # `any` would stop early
        if not matches or scheme.lower() != b"bearer":
            message = "The API key is missing or wrong. Send it in the header `Authorization: Bearer <key>`."
            raise ApiError(message, status=401, code="invalid_api_key")
