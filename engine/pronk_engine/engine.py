"""The engine's public face, in the caller's process."""

import itertools
import logging
import threading
from array import array
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Self

from msgspec.structs import replace

from pronk_engine.children import Children
from pronk_engine.config import EngineConfig
from pronk_engine.errors import EngineError, InvalidRequest, StartupError
from pronk_engine.grammar import Grammars
from pronk_engine.messages import Abort, Submit, UseTokenizer
from pronk_engine.request import Completion, Output, SamplingParams
from pronk_engine.stats import Stats
from pronk_engine.step import Capacity
from pronk_engine.validation import check_config, checked_request, checked_urgency

logger = logging.getLogger(__name__)

_CLOSED = "The engine was closed."


class Engine:
    """A model, loaded in child processes, that continues prompts of token ids. Any thread may call any method."""

    def __init__(self, config: EngineConfig, progress: Callable[[str, int, int], None] | None = None) -> None:
        """Returns once the model is warm, or raises StartupError. Meanwhile calls `progress(stage, done, total)`."""
        check_config(config)
        if config.node_rank:
            raise StartupError("An Engine is node 0. Start the other nodes with `pronk serve --node-rank`.")
        self._children = Children(config, progress)
        self._stats = Stats()
        self._grammars: Grammars | None = None
        self._ids = itertools.count()
        self._open: dict[int, Callable[[Output], None]] = {}
        self._ended: str | None = None  # why no more requests are taken
        self._accepting = threading.Lock()  # a request is opened wholly before the end, or not at all
        self._delivering = threading.RLock()
        self._outbox = self._children.open_outbox()
        self._reader = threading.Thread(target=self._read, name="pronk-reader", daemon=True)
        self._reader.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):  # so that the other nodes fail too, and are restarted with this one
            self._end(_CLOSED, str(error) or repr(error))
        self.close()

    @property
    def capacity(self) -> Capacity:
        """The limits that were settled at start-up."""
        return self._children.capacity

    @property
    def stats(self) -> Stats:
        """The scheduler's latest state, which is at least as new as the last output delivered."""
        return self._stats

    @property
    def failure(self) -> str | None:
        """Why the engine stopped by itself. None while it runs, and after a plain `close`."""
        return None if self._ended == _CLOSED else self._ended

    def use_tokenizer(self, text: str, eos_token_ids: Sequence[int] | None = None) -> frozenset[int]:
        """Lets requests have grammars. `text` is that of a tokenizer.json; ValueError if llguidance cannot use it.

        `eos_token_ids` end a constrained reply, by default the model's. Returns the tokens that match no text.
        """
        ends = self.capacity.eos_token_ids if eos_token_ids is None else tuple(eos_token_ids)
        self._outbox.put([UseTokenizer(text, ends)])
        self._grammars = Grammars(text, self.capacity.vocab_size, ends)
        return self._grammars.special

    def check(self, prompt: Sequence[int], sampling: SamplingParams) -> Sequence[int]:
        """Raises what `submit` would, InvalidRequest or EngineError, and also compiles any grammar, which takes time.

        Returns a packed copy of the prompt, which `submit` takes without a Python object for each token.
        """
        packed, _ = self._checked(prompt, sampling)
        self._check_running()
        if self._grammars and sampling.grammar is not None:
            self._grammars.start(sampling.grammar)
        return packed

    def submit(
        self,
        prompt: Sequence[int],
        sampling: SamplingParams,
        deliver: Callable[[Output], None],
        *,
        priority: int = 0,
        deadline: float | None = None,
    ) -> int:
        """Queues a request without blocking, and returns its id.

        `deliver` gets each output, up to one with a `finish_reason` or an `error`. It runs on the one thread
        that serves all requests, perhaps before `submit` returns, and should not block. If it raises, its
        request is aborted. A grammar that does not compile gives an output with an `error`.

        A lower `priority` is read first. `deadline` is a `time.monotonic()` for the first token. A request that is
        predicted to miss it, or to make another of its priority miss, is refused at once by an output with `late` set.
        """
        return self._enqueue([self._checked(prompt, sampling)], deliver, *checked_urgency(priority, deadline))[0]

    def abort(self, request_id: int) -> None:
        """Ends a request, if it is still open, and frees its pages and slot. No output follows the return."""
        if self._open.pop(request_id, None) is not None:
            self._outbox.put([Abort(request_id)])
        with self._delivering:  # waits out an output that was already on its way
            pass

    def generate(
        self, prompts: Sequence[Sequence[int]], sampling: SamplingParams | Sequence[SamplingParams]
    ) -> list[Completion]:
        """Runs the prompts together and waits for all. If any is invalid none runs; if any fails, EngineError."""
        samplings = [sampling] * len(prompts) if isinstance(sampling, SamplingParams) else sampling
        if len(samplings) != len(prompts):
            raise ValueError(f"Got {len(prompts)} prompts but {len(samplings)} sets of sampling parameters.")
        requests = [self._checked(*request) for request in zip(prompts, samplings, strict=True)]
        inbox: SimpleQueue[Output] = SimpleQueue()
        outputs: dict[int, list[Output]] = {request_id: [] for request_id in self._enqueue(requests, inbox.put)}
        unfinished = set(outputs)
        try:
            while unfinished:
                output = inbox.get()
                if output.error is not None:
                    raise InvalidRequest(output.error, output.param) if output.param else EngineError(output.error)
                outputs[output.request_id].append(output)
                if output.finish_reason is not None:
                    unfinished.remove(output.request_id)
        finally:
            for request_id in unfinished:
                self.abort(request_id)
        return [_gather(*request) for request in zip(outputs.values(), samplings, strict=True)]

    def close(self) -> None:
        """Ends the child processes. Open requests get an error."""
        self._end(_CLOSED)
        if threading.current_thread() is not self._reader:
            self._reader.join()

    def _checked(self, prompt: Sequence[int], sampling: SamplingParams) -> "tuple[array[int], SamplingParams]":
        packed, sampling = checked_request(prompt, sampling, self.capacity)
        if sampling.grammar is not None and self._grammars is None:
            raise InvalidRequest("A grammar needs a tokenizer: call `use_tokenizer` first.", "grammar")
        return packed, sampling

    def _check_running(self) -> None:
        if self._ended is not None:
            raise EngineError(self._ended)

    def _enqueue(
        self,
        requests: "list[tuple[array[int], SamplingParams]]",
        deliver: Callable[[Output], None],
        priority: int = 0,
        deadline: float | None = None,
    ) -> list[int]:
        with self._accepting:
            self._check_running()
            commands = [
                Submit(next(self._ids), prompt.tobytes(), sampling, priority, deadline) for prompt, sampling in requests
            ]
            ids = [command.request_id for command in commands]
            self._open.update(dict.fromkeys(ids, deliver))
            self._outbox.put(commands)
        return ids

    def _end(self, reason: str, callers_error: str | None = None) -> str:
        """Stops the engine, and returns the first reason given for that."""
        with self._accepting:
            reason = self._ended = self._ended or reason
        self._children.kill(self.failure or callers_error)
        return reason

    def _read(self) -> None:
        try:
            while True:
                report = self._children.receive()
                self._stats = report.stats
                for output in report.outputs:
                    self._deliver(output)
        except Exception as error:
            reason = self._end(str(error) or repr(error))
        self._stats = replace(self._stats, running=0, waiting=0, pages_in_use=0)
        for request_id in list(self._open):
            self._deliver(Output(request_id, None, error=reason))
        self._outbox.close()
        self._children.close()

    def _deliver(self, output: Output) -> None:
        is_last = output.finish_reason is not None or output.error is not None
        with self._delivering:
            deliver = self._open.pop(output.request_id, None) if is_last else self._open.get(output.request_id)
            if deliver is None:
                return
            try:
                deliver(output)
            except BaseException:  # even a CancelledError must not end the thread that serves everyone
                logger.exception("Aborting request %d, whose output could not be delivered.", output.request_id)
                self.abort(output.request_id)


def _gather(outputs: list[Output], sampling: SamplingParams) -> Completion:
    prefill, finish_reason = outputs[0].prefill, outputs[-1].finish_reason
    assert prefill is not None and finish_reason is not None
    logprobs = [output.logprobs for output in outputs if output.logprobs is not None]
    return Completion(
        tokens=[output.token for output in outputs if output.token is not None],
        logprobs=None if sampling.logprobs is None else logprobs,
        prompt_logprobs=prefill.logprobs,
        finish_reason=finish_reason,
        cached_tokens=prefill.cached_tokens,
    )
