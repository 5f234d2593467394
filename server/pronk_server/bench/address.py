"""The server's address, kept apart from the secrets that came with it."""

import base64
import re
from dataclasses import dataclass, field
from typing import Self

from yarl import URL

from pronk_server.bench.errors import BenchError, printable

_MESSAGE_CHARACTERS = 500
_SHORTEST_SECRET = 4  # hiding every "x" or "1" would ruin a message and protect nothing


@dataclass(frozen=True)
class Address:
    base: URL  # as in http://host:8000/v1, and safe to show
    query: str = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)

    @classmethod
    def parse(cls, text: str, api_key: str | None) -> Self:
        """No message quotes the URL, which may hold a password."""
        try:
            url = URL(text if "://" in text else f"http://{text}")
            if url.scheme not in ("http", "https") or not url.host:
                raise ValueError
        except ValueError:
            raise BenchError("The URL must look like http://127.0.0.1:8000 or https://example.com/v1.") from None
        token = (api_key or "").strip()
        if not (token.isascii() and token.isprintable()):
            raise BenchError("The API key has a character that cannot be sent in a header.")
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        secrets = [token, *url.query.values()]
        if url.user or url.password:
            basic = base64.b64encode(f"{url.user or ''}:{url.password or ''}".encode()).decode()
            headers = {"Authorization": f"Basic {basic}"}
            secrets += [basic, url.password or url.user or ""]
        path = re.sub(r"(/chat/completions|/completions|/models)?/*$", "", url.path, count=1) or "/v1"
        hidden = {each for each in (*secrets, url.raw_query_string) if len(each) >= _SHORTEST_SECRET}
        return cls(url.origin().with_path(path), url.raw_query_string, headers, tuple(sorted(hidden, key=len)))

    def route(self, name: str) -> URL:
        return URL(f"{self.base}/{name}?{self.query}", encoded=True)

    def safe(self, message: str) -> str:
        """Fit to keep and to show. Some servers quote the key that they refuse."""
        for secret in reversed(self.secrets):
            message = message.replace(secret, "***")
        return printable(message[:_MESSAGE_CHARACTERS])
