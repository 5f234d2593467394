"""The scheduler's process: takes the caller's commands and rank 0's results, and sends out steps."""

import selectors
import time
from array import array
from contextlib import suppress

from msgspec.structs import replace

from pronk_engine.channel import Channel, stay_awake
from pronk_engine.child import calm_collector, run_child
from pronk_engine.errors import InvalidRequest
from pronk_engine.grammar import Constraint, Grammars
from pronk_engine.messages import (
    PULSE_SECONDS,
    Abort,
    Command,
    Progress,
    Pulse,
    Ready,
    Report,
    StartScheduler,
    Submit,
    UseTokenizer,
)
from pronk_engine.request import Output
from pronk_engine.scheduler.calibration import calibrate
from pronk_engine.scheduler.compiler import Compiler
from pronk_engine.scheduler.scheduler import Scheduler
from pronk_engine.step import Masks, Step, StepResult


class Loop:
    """No send here can deadlock: the ranks and the caller each read on a thread that never waits to write."""

    def __init__(self, caller: Channel, ranks: list[Channel]) -> None:
        start: StartScheduler = caller.receive(StartScheduler)
        self.caller, self.ranks, self.capacity = caller, ranks, start.capacity
        caller.send(Progress("Timing steps", 0, 0))
        costs = calibrate(start.capacity, self._time)
        self.scheduler = Scheduler(
            start.capacity,
            costs,
            policy=start.policy,
            prefix_caching=start.prefix_caching,
            seed=start.seed,
            backoff=start.backoff,
        )
        self.compiler = Compiler()
        self.reported = self.scheduler.stats
        self.held: list[Output] = []  # for the next report
        self.pulse_due = 0.0
        calm_collector()
        caller.send(Ready(None))

    def run(self) -> None:
        selector = selectors.PollSelector()
        # Of those that are ready, the lowest number goes first.
        selector.register(self.ranks[0], selectors.EVENT_READ, (0, self._complete))
        selector.register(self.compiler, selectors.EVENT_READ, (1, self._add_compiled))
        selector.register(self.caller, selectors.EVENT_READ, (2, self._obey))
        patience = 0.0
        while True:
            if patience:
                stay_awake(selector, seconds=patience)
            else:
                self._wait(selector)
            # Read what has piled up, so that it can join one step, but no more than a step could admit.
            for _ in range(self.capacity.max_num_seqs):
                if not (ready := selector.select(0)):
                    break
                min(key.data for key, _ in ready)[1]()
            while not (patience := self.scheduler.patience) and (step := self.scheduler.plan()) is not None:
                self._broadcast(step)
                self._send_masks()
            self._report([])

    def _wait(self, selector: selectors.BaseSelector) -> None:
        """Returns when there is something to read."""
        if self.capacity.steps_in_flight > 1:  # otherwise the model needs every core
            stay_awake(selector)
        while True:
            if not self.scheduler.busy:
                self._pulse()
            if selector.select(PULSE_SECONDS):
                return

    def _pulse(self) -> None:
        if (now := time.monotonic()) >= self.pulse_due:
            self.caller.send(Pulse())
            self.pulse_due = now + PULSE_SECONDS

    def _time(self, step: Step) -> float:
        started = time.monotonic()
        self._broadcast(step)
        self.ranks[0].receive(StepResult)
        return time.monotonic() - started

    def _complete(self) -> None:
        self.held += self.scheduler.complete(self.ranks[0].receive(StepResult))
        if not self.scheduler.checked:  # otherwise the device waits for its next step, which goes first
            self._report([])
        self._send_masks()
        self._pulse()

    def _obey(self) -> None:
        for command in self.caller.receive(list[Command]):
            if isinstance(command, UseTokenizer):
                with suppress(ValueError):  # the caller meets the same one, and sends no grammar
                    self.compiler.grammars = Grammars(command.text, self.capacity.vocab_size, command.eos_token_ids)
            elif isinstance(command, Abort):
                self.compiler.abort(command.request_id)
                self.scheduler.abort(command.request_id)
            elif command.sampling.grammar is None:
                self._add(command)
            else:
                self.compiler.add(command)

    def _add_compiled(self) -> None:
        for submit, compiled in self.compiler.take():
            try:
                self._add(submit, compiled.result())
            except InvalidRequest as error:
                self._report([Output(submit.request_id, None, error=str(error), param=error.param)])

    def _add(self, submit: Submit, constraint: Constraint | None = None) -> None:
        request = submit.request_id, array("I", submit.prompt), submit.sampling, constraint
        if refusal := self.scheduler.add(*request, priority=submit.priority, deadline=submit.deadline):
            self._report([refusal])

    def _send_masks(self) -> None:
        masks, failures = self.scheduler.masks()
        if masks is not None:
            self._broadcast(masks)
            self._report(failures)

    def _broadcast(self, message: Step | Masks) -> None:
        for rank in self.ranks:
            rank.send(message)

    def _report(self, outputs: list[Output]) -> None:
        outputs, self.held, stats = self.held + outputs, [], self.scheduler.stats
        if compiling := len(self.compiler):
            stats = replace(stats, waiting=stats.waiting + compiling)
        if outputs or stats != self.reported:
            self.caller.send(Report(outputs, stats))
            self.reported = stats


if __name__ == "__main__":
    run_child(lambda caller, ranks: Loop(caller, ranks).run())
