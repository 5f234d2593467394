"""Turns requests away while too many are open, so that those let in keep their time to first token."""

import asyncio
import logging
from typing import Any

from pronk_server.choice import Choice
from pronk_server.errors import ApiError
from pronk_server.job import Job

log = logging.getLogger(__name__)


class Admission:
    """A request holds its places until its task ends. The edge gives each one a task, which also sends its stream.

    The counts are kept here, on the event loop, because the engine's lag a step behind and would let a burst in.
    """

    def __init__(self, max_choices: int | None, max_tokens: int | None) -> None:
        self._max_choices = max_choices  # running or waiting
        self._max_tokens = max_tokens  # in the prompts of choices that have no token yet
        self._places: dict[asyncio.Task[Any], int] = {}
        self._prefilling: dict[asyncio.Task[Any], list[Choice]] = {}

    def reserve(self) -> None:
        """Takes one place before the body is parsed, so that the excess does not wait to be tokenized."""
        task = _current_task()
        self._take(task, 1)
        task.add_done_callback(self._release)

    def admit(self, job: Job) -> None:
        """Takes a place for each of the job's choices, in exchange for the one reserved."""
        task, choices = _current_task(), len(job.choices)
        if self._max_choices is not None and choices > self._max_choices:
            # No retry could succeed, so this is not a 503.
            raise ApiError(
                f"The request makes {choices} choices, over the --max-num-queued-reqs of {self._max_choices}.",
                "n" if job.n > 1 else job.prompt_param,
            )
        self._take(task, choices)
        self._prefilling[task] = job.choices

    def _take(self, task: asyncio.Task[Any], places: int) -> None:
        self._places.pop(task, None)
        if self._max_choices is not None and sum(self._places.values()) + places > self._max_choices:
            raise _full(f"--max-num-queued-reqs of {self._max_choices}")
        # As in vLLM, the request's own prompt is not counted, so one longer than the limit can still be served.
        if self._max_tokens is not None and self._backlog() >= self._max_tokens:
            raise _full(f"--max-num-queued-tokens of {self._max_tokens}")
        self._places[task] = places

    def _backlog(self) -> int:
        self._prefilling = {
            task: waiting
            for task, choices in self._prefilling.items()
            if (waiting := [choice for choice in choices if not choice.outputs])
        }
        return sum(len(choice.prompt) for choices in self._prefilling.values() for choice in choices)

    def _release(self, task: asyncio.Task[Any]) -> None:
        self._places.pop(task, None)
        self._prefilling.pop(task, None)


def _current_task() -> asyncio.Task[Any]:
    task = asyncio.current_task()
    assert task is not None
    return task


def _full(limit: str) -> ApiError:
    log.info("Turned a request away at the %s", limit)
    return ApiError(f"The server is at its {limit}. Try again shortly.", status=503, code="queue_full")
