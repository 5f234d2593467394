"""A job while it runs: its requests in the engine, its usage and its clock."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Iterator
from typing import Self

from pronk_engine import EngineError, Output, Prefill
from pronk_server.choice import Choice, Delta
from pronk_server.edge import Arrival
from pronk_server.errors import ApiError, engine_failed, too_late
from pronk_server.job import Job, Json
from pronk_server.timings import Timings

HEARTBEAT_SECONDS = 10.0
MOST_UNSENT = 2**18  # of a stream's tokens and their likeliest rivals, at about 120 bytes each
TOKENS_A_TURN = 256  # so that a stream which catches up leaves the event loop to others in between

log = logging.getLogger(__name__)


class _Running:
    """A choice that the engine is working on."""

    def __init__(self, choice: Choice) -> None:
        self.choice = choice
        self.submitted_at = self.last_token_at = time.monotonic()


class Generation:
    """Entering submits the job. Leaving, for whatever reason, aborts what is left of it and logs one line."""

    def __init__(self, job: Job, arrival: Arrival, deadline: float | None) -> None:
        self.timings: Timings | None = None  # of the first token of any choice
        self._job = job
        self._arrival = arrival
        self._deadline = deadline
        self._engine = job.service.engine
        self._metrics = job.service.metrics
        self._running: dict[int, _Running] = {}
        self._outputs: deque[Output] = deque()
        rivals = job.choices[0].sampling.logprobs or 0
        self._most_unsent = MOST_UNSENT // (1 + rivals) if job.body.stream else math.inf
        self._overrun = False
        self._wake = asyncio.Event()
        self._refused = False
        self._prompts_read: set[int] = set()
        self._prompt_tokens = self._cached_tokens = self._completion_tokens = 0

    async def __aenter__(self) -> Self:
        self._heartbeat = asyncio.get_running_loop().call_later(HEARTBEAT_SECONDS, self._beat)
        try:
            await self._submit()
            if self._deadline is not None:  # a refusal must come before a stream's headers
                await self._wake.wait()
                for output in self._outputs:
                    self._check(output)
        except BaseException as error:
            await self.__aexit__(type(error))
            raise
        return self

    async def __aexit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._heartbeat.cancel()
        self._abort()
        elapsed = time.monotonic() - self._arrival.time
        if error:
            outcome = "refused" if self._refused else "failed" if issubclass(error, Exception) else "aborted"
        else:
            assert self.timings
            outcome = "finished"
            self._metrics.end_to_end.observe(elapsed)
            self._metrics.decode.observe(elapsed - self.timings.ttft_ms / 1e3)
        log.info(
            "Request %r %s: prompt_tokens=%d cached_tokens=%d completion_tokens=%d total_ms=%.1f %s",
            self._arrival.request_id,
            outcome,
            sum(map(len, self._job.prompts)),
            self._cached_tokens,
            self._completion_tokens,
            elapsed * 1e3,
            self.timings or "ttft_ms=none",
        )

    @property
    def finished(self) -> bool:
        return not self._running

    async def wait(self) -> Iterator[Delta]:
        """Waits for deltas, but gives none at each heartbeat. `usage` and `timings` advance as they are read."""
        await (asyncio.sleep(0) if self._outputs else self._wake.wait())
        self._wake.clear()
        if self._overrun:
            message = f"The stream was read too slowly, and fell over {self._most_unsent} tokens behind the model."
            raise ApiError(message, status=408, code="slow_client")
        return self._deltas()

    def usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self._job.reasoning_tokens},
        }

    async def _submit(self) -> None:
        deliver, priority = self._job.service.relay.to(self._receive), self._job.body.priority or 0
        for choice in self._job.choices:
            running = _Running(choice)
            try:
                request_id = self._engine.submit(
                    choice.prompt, choice.sampling, deliver, priority=priority, deadline=self._deadline
                )
            except EngineError as error:
                raise engine_failed(error) from None
            self._running[request_id] = running
            await asyncio.sleep(0)  # many long prompts would otherwise hold the loop

    def _receive(self, output: Output) -> None:
        if self._overrun:
            return
        self._outputs.append(output)
        if len(self._outputs) > self._most_unsent:
            self._overrun = True
            self._outputs.clear()
            self._abort()
        self._wake.set()

    def _abort(self) -> None:
        for request_id in self._running:
            self._engine.abort(request_id)

    def _beat(self) -> None:
        # One repeating timer, because a timeout on each wait would cost more than the token it waits for.
        self._heartbeat = asyncio.get_running_loop().call_later(HEARTBEAT_SECONDS, self._beat)
        self._wake.set()

    def _deltas(self) -> Iterator[Delta]:
        for _ in range(TOKENS_A_TURN):
            if not self._outputs:
                return
            output = self._outputs.popleft()
            running = self._running.get(output.request_id)
            if running is None:
                continue  # it was on its way when a stop string ended its choice
            self._check(output)
            delta = running.choice.advance(output)
            now = time.monotonic()
            if output.prefill:
                self._count_prefill(running, output.prefill, now)
            else:
                self._metrics.inter_token.observe(now - running.last_token_at)
            running.last_token_at = now
            if output.token is not None:
                self._completion_tokens += 1
                self._metrics.generation_tokens.inc()
            if delta.finish_reason:
                del self._running[output.request_id]
                self._metrics.finished[delta.finish_reason].inc()
                if not output.finish_reason:
                    self._engine.abort(output.request_id)
            yield delta

    def _check(self, output: Output) -> None:
        if output.error is None:
            return
        if output.late is not None:
            self._refused = True
            raise too_late(output.error, output.late)
        if output.param:
            raise ApiError(output.error, self._job.field_for(output.param))
        raise engine_failed(output.error) if self._engine.failure else ApiError(output.error, status=500)

    def _count_prefill(self, running: _Running, prefill: Prefill, now: float) -> None:
        if self.timings is None:
            simulated = self._job.service.config.simulate_tp is not None
            self.timings = Timings.measure(self._arrival.time, running.submitted_at, prefill, now, simulated=simulated)
            asyncio.get_running_loop().call_soon(self._metrics.observe_first_token, self.timings)  # after its chunk
        # A prompt counts once, however many samples it has.
        choice = running.choice
        if (prompt_index := choice.index // self._job.n) not in self._prompts_read:
            self._prompts_read.add(prompt_index)
            self._prompt_tokens += len(choice.prompt)
            self._cached_tokens += prefill.cached_tokens
            self._metrics.prompt_tokens.inc(len(choice.prompt))
