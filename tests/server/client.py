"""What the tests do to a server, scripted or real."""

import json
import socket
import time
import warnings

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Client:
    def __init__(self, url, model):
        self.model = model
        self.http = httpx.Client(base_url=url, timeout=120, trust_env=False)
        self.sdk = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.sdk.close()

    def chat(self, messages=HELLO, **fields):
        return self.sdk.chat.completions.create(model=self.model, messages=messages, **fields)

    def complete(self, prompt="Hello", **fields):
        # The SDK marks this route as deprecated, but evaluation and load tools all use it.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return self.sdk.completions.create(model=self.model, prompt=prompt, **fields)

    def chunks(self, route, **fields):
        """A stream's chunks as plain JSON, after checking its framing."""
        response = self.http.post(route, json={"stream": True, **fields})
        assert response.headers["content-type"].startswith("text/event-stream"), response.text
        *events, done, end = response.text.split("\n\n")
        assert (done, end) == ("data: [DONE]", "")
        return [json.loads(event.removeprefix("data: ")) for event in events if not event.startswith(":")]

    def begin(self, route, **fields):
        """Sends a request and returns its socket, for the test to hang up on."""
        body = json.dumps(fields).encode()
        connection = socket.create_connection((self.http.base_url.host, self.http.base_url.port))
        connection.sendall(
            f"POST {route} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
        )
        return connection

    def samples(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        (value,) = (
            each.value for each in self.samples() if each.name == name and labels.items() <= each.labels.items()
        )
        return value

    def load(self):
        """Requests running, requests waiting, and the share of the cache in use."""
        values = {sample.name: sample.value for sample in self.samples()}
        names = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
        return tuple(values[f"vllm:{name}"] for name in names)


def eventually(condition, seconds=60):
    """Whether the condition comes to hold. The deadline only keeps a failing test from hanging."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True
