"""An OpenAI-compatible server that shares no code with Pronk's, with delays and faults that a test sets."""

import asyncio
import json
import socket
import threading
from contextlib import contextmanager

from aiohttp import web

TEMPLATE_TOKENS = 11
TOKENS_PER_WORD = 2


def event(chunk):
    return f"data: {json.dumps(chunk)}\n\n".encode()


def words(body):
    texts = [message["content"] for message in body["messages"]] if "messages" in body else [body["prompt"]]
    return " ".join(texts).split()


def prompt_tokens(body):
    if isinstance(body.get("prompt"), list):
        return len(body["prompt"])
    return len(words(body)) * TOKENS_PER_WORD + TEMPLATE_TOKENS * ("messages" in body)


class Mock:
    def __init__(self, url):
        self.url = url
        self.first_token_s = self.gap_s = 0
        self.gather = 0  # no reply begins until this many are open
        self.usage = True
        self.most_tokens = 1000
        self.models = {"data": [{"id": "mock", "max_model_len": 40000}]}
        self.fault = None  # given a request's number and the request, answers in place of the mock, or gives None
        self.requests, self.bodies = [], []  # without the trial requests, which ask for two tokens
        self.open = self.most_open = 0
        self._gathered = asyncio.Event()

    async def list_models(self, request):
        return web.json_response(self.models)

    async def complete(self, request):
        body = await request.json()
        if body.get("max_tokens") == 2:
            return await self._stream(request, body)
        self.requests.append(request)
        self.bodies.append(body)
        if self.fault and (response := await self.fault(len(self.bodies) - 1, request)) is not None:
            return response
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        if self.open >= self.gather:
            self._gathered.set()
        await self._gathered.wait()
        response = await self._stream(request, body, self.first_token_s)
        self.open -= 1
        return response

    async def _stream(self, request, body, first_token_s=0):
        chat = request.path.endswith("chat/completions")
        response = await begin(request)
        await response.write(
            event({"choices": [{"delta": {"role": "assistant", "content": ""}}]}) if chat else b":\n\n"
        )
        count = min(body.get("max_tokens", 3), self.most_tokens)
        for index in range(count):
            await asyncio.sleep(self.gap_s if index else first_token_s)
            text = f" w{index}"
            await response.write(event({"choices": [{"delta": {"content": text}} if chat else {"text": text}]}))
        await response.write(event({"choices": [{"finish_reason": "length"}]}))
        if self.usage:
            usage = {"prompt_tokens": prompt_tokens(body), "completion_tokens": count}
            await response.write(event({"choices": [], "usage": usage}))
        await response.write(b"data: [DONE]\n\n")
        return response


async def begin(request):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    return response


def refusal(status, message, **headers):
    return web.json_response({"error": {"message": message}}, status=status, headers=headers)


@contextmanager
def mock_server():
    listener = socket.create_server(("127.0.0.1", 0))
    mock = Mock(f"http://127.0.0.1:{listener.getsockname()[1]}")
    app = web.Application()
    app.router.add_get("/v1/models", mock.list_models)
    app.router.add_post("/v1/{route:.*completions}", mock.complete)
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
    loop = asyncio.new_event_loop()
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.SockSite(runner, listener, backlog=1024).start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield mock
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.run_until_complete(runner.cleanup())
        loop.close()
