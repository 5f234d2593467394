"""An engine that says what it is told to, and a server around it."""

import functools
import itertools
import socket
import threading
import time
from contextlib import contextmanager

from pronk_engine import Capacity, EngineConfig, EngineError, Logprobs, Output, Prefill, Stats
from pronk_engine.grammar import Grammars
from pronk_engine.validation import checked_request
from pronk_server.lifecycle import serve_http
from pronk_server.prompts import Prompter
from pronk_server.sampling import SamplingDefaults
from pronk_server.service import Service
from tests.server.client import Client

EOS = 2
RIVALS = range(1000, 1020)


class ScriptedEngine:
    """Answers every prompt with `script` and then EOS, a token a step. A test can hold it after any step."""

    def __init__(self, vocab_size=49152, max_model_len=8192, eos_token_ids=(EOS,)):
        self.capacity = Capacity(
            max_model_len=max_model_len,
            max_num_seqs=4,
            max_num_batched_tokens=512,
            page_size=16,
            pages=100,
            stateful=False,
            snapshots=0,
            steps_in_flight=1,
            vocab_size=vocab_size,
            eos_token_ids=eos_token_ids,
        )
        self.script = []
        self.hold_after = None  # a number of tokens
        self.tokens_a_step = 1
        self.draft_counts = {}  # fields of `stats`
        self.failure = None
        self.late = None  # seconds, with which every request is refused
        self.submitted, self.urgencies = [], []
        self._open = {}
        self._ids = itertools.count()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    @property
    def stats(self):
        running = min(len(self._open), self.capacity.max_num_seqs)
        counts = {"preemptions": 3, "prefix_queries": 40, "prefix_hits": 16} | self.draft_counts
        return Stats(running, len(self._open) - running, running * 5, **counts)

    def use_tokenizer(self, text, eos_token_ids):
        self._grammars, special = _grammars(text, self.capacity.vocab_size, tuple(eos_token_ids))
        return special

    def check(self, prompt, sampling):
        if self.failure:
            raise EngineError(self.failure)
        if sampling.grammar is not None:
            self._grammars.start(sampling.grammar)
        return checked_request(prompt, sampling, self.capacity)[0]

    def submit(self, prompt, sampling, deliver, priority=0, deadline=None):
        prompt, sampling = checked_request(self.check(prompt, sampling), sampling, self.capacity)
        with self._lock:
            request_id = next(self._ids)
            self.submitted.append((list(prompt), sampling))
            self.urgencies.append((priority, deadline))
            if self.late is None:
                self._open[request_id] = self._outputs(request_id, prompt, sampling), deliver
            else:
                deliver(Output(request_id, None, error="Too slow.", late=self.late))
        return request_id

    def abort(self, request_id):
        with self._lock:
            self._open.pop(request_id, None)

    def fail(self, reason):
        with self._lock:
            self.failure = reason
            for request_id, (_, deliver) in self._open.items():
                deliver(Output(request_id, None, error=reason))
            self._open.clear()

    def close(self):
        self._closed.set()
        self._thread.join()

    def _run(self):
        while not self._closed.wait(0.001):
            with self._lock:
                for request_id, (outputs, deliver) in list(self._open.items())[: self.capacity.max_num_seqs]:
                    for output in filter(None, itertools.islice(outputs, self.tokens_a_step)):
                        deliver(output)
                        if output.finish_reason:
                            del self._open[request_id]
                            break

    def _outputs(self, request_id, prompt, sampling):
        started = time.monotonic()
        scores = None if sampling.prompt_logprobs is None else [score(t, sampling.prompt_logprobs) for t in prompt[1:]]
        for count, token in enumerate([*self.script, EOS], start=1):
            while self.hold_after is not None and count > self.hold_after:
                yield None
            prefill = Prefill(started, time.monotonic(), len(prompt) // 2, 0.25, scores) if count == 1 else None
            if sampling.max_tokens == 0:
                yield Output(request_id, None, None, "length", prefill)
            stops = token == EOS or token in sampling.stop_token_ids
            finish_reason = "stop" if stops else "length" if count == sampling.max_tokens else None
            logprobs = None if sampling.logprobs is None else score(token, sampling.logprobs)
            yield Output(request_id, token, logprobs, finish_reason, prefill)


@functools.cache
def _grammars(*arguments):
    grammars = Grammars(*arguments)
    return grammars, grammars.special


def logprob_of(token):
    return -1 - token / 1024


def score(token, rivals):
    return Logprobs(logprob_of(token), [(rival, -0.5 - rank) for rank, rival in enumerate(RIVALS[:rivals])])


@contextmanager
def serving(app):
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    with listener, serve_http(app, listener, close_engine=lambda: None), Client(url, "scripted") as client:
        yield client


@contextmanager
def scripted(app, tokenizer, defaults=None, simulate_tp=None, family="plain", **sizes):
    """Gives `app` a new engine, and with it new metrics."""
    engine = ScriptedEngine(**sizes)
    config = EngineConfig("some/model", simulate_tp=simulate_tp)
    prompter = tokenizer and Prompter(tokenizer, family)
    app.service = Service("scripted", config, engine, tokenizer, defaults or SamplingDefaults(), prompter)
    try:
        yield engine
    finally:
        app.service = None
        engine.close()
