"""Turns requests away while too many are open, so that those let in keep their time to first token."""

import asyncio
import logging
from typing import Any

from pronk_server.choice import Choice
from pronk_server.errors import ApiError
from pronk_server.job import Job
from pronk_server.options import ServerOptions

# By default, so many choices may be open for each that can run, and at least so many.
CHOICES_A_SLOT, FEWEST_CHOICES = 8, 128

log = logging.getLogger(__name__)


class Admission:
    """A request holds its places until its task ends. The edge gives each one a task, which also sends its stream.

    The counts are kept here, on the event loop, because the engine's lag a step behind and would let a burst in.
    """

    def __init__(self, options: ServerOptions) -> None:
        self._max_choices = options.max_num_queued_reqs  # running or waiting
        self._max_tokens = options.max_num_queued_tokens  # in the prompts of choices that have no token yet
        self._places: dict[asyncio.Task[Any], int] = {}
        self._taken = 0
        self._prefilling: dict[asyncio.Task[Any], list[Choice]] = {}
        self._backlog = 0  # at most: it is counted anew only when it reaches the limit

    @property
    def busy(self) -> bool:
        return bool(self._places)

    def reserve(self, max_num_seqs: int) -> None:
        """Takes one place before the body is parsed, so that the excess does not wait to be tokenized."""
        task = _current_task()
        self._take(task, 1, self._max_choices or max(FEWEST_CHOICES, CHOICES_A_SLOT * max_num_seqs))
        task.add_done_callback(self._release)

    def admit(self, job: Job) -> None:
        """Takes a place for each of the job's choices. Under the default bound, its one place is enough to enter."""
        task, choices = _current_task(), len(job.choices)
        if self._max_choices is not None and choices > self._max_choices:
            # No retry could succeed, so this is not a 503.
            raise ApiError(
                f"The request makes {choices} choices, over the --max-num-queued-reqs of {self._max_choices}.",
                "n" if job.n > 1 else job.prompt_param,
            )
        self._release(task)  # at once, or a request that is refused here would turn others away until its 503 is sent
        self._take(task, choices, self._max_choices)
        self._prefilling[task] = job.choices
        self._backlog += sum(len(choice.prompt) for choice in job.choices)

    def _take(self, task: asyncio.Task[Any], places: int, limit: int | None) -> None:
        if limit is not None and self._taken + places > limit:
            raise _full(f"--max-num-queued-reqs of {limit}")
        # As in vLLM, the request's own prompt is not counted, so one longer than the limit can still be served.
        if self._backlog >= self._max_tokens and self._count_backlog() >= self._max_tokens:
            raise _full(f"--max-num-queued-tokens of {self._max_tokens}")
        self._places[task] = places
        self._taken += places

    def _count_backlog(self) -> int:
        choices = (choice for choices in self._prefilling.values() for choice in choices)
        self._backlog = sum(len(choice.prompt) for choice in choices if not choice.outputs)
        return self._backlog

    def _release(self, task: asyncio.Task[Any]) -> None:
        self._taken -= self._places.pop(task, 0)
        self._prefilling.pop(task, None)


def _current_task() -> asyncio.Task[Any]:
    task = asyncio.current_task()
    assert task is not None
    return task


def _full(limit: str) -> ApiError:
    log.info("Turned a request away at the %s", limit)
    return ApiError(f"The server is at its {limit}. Try again shortly.", status=503, code="queue_full", retry_after=1)
