"""The scheduler's process: takes the caller's commands and rank 0's results, and sends out steps."""

import selectors
from array import array

from pronk_engine.channel import Channel, stay_awake
from pronk_engine.child import run_child
from pronk_engine.messages import Command, Report, StartScheduler, Submit
from pronk_engine.request import Output
from pronk_engine.scheduler.scheduler import Scheduler
from pronk_engine.step import StepResult


def main(caller: Channel, ranks: list[Channel]) -> None:
    start: StartScheduler = caller.receive(StartScheduler)
    scheduler = Scheduler(start.capacity, prefix_caching=start.prefix_caching)
    reported = scheduler.stats
    selector = selectors.PollSelector()
    for channel in (caller, ranks[0]):
        selector.register(channel, selectors.EVENT_READ)

    # No send here can deadlock: the ranks and the caller each read on a thread that never waits to write.
    def report(outputs: list[Output]) -> None:
        nonlocal reported
        stats = scheduler.stats
        if outputs or stats != reported:
            caller.send(Report(outputs, stats))
            reported = stats

    while True:
        if start.capacity.steps_in_flight > 1:  # otherwise the model needs every core
            stay_awake(selector)
        # Read what has piled up, so that it can join one step, but no more than a step could admit.
        for count in range(start.capacity.max_num_seqs):
            if not (ready := selector.select(0 if count else None)):
                break
            if any(key.fileobj is not caller for key, _ in ready):
                report(scheduler.complete(ranks[0].receive(StepResult)))
            else:
                _obey(scheduler, caller.receive(list[Command]))
        while (step := scheduler.plan()) is not None:
            for rank in ranks:
                rank.send(step)
        report([])


def _obey(scheduler: Scheduler, commands: list[Command]) -> None:
    for command in commands:
        if isinstance(command, Submit):
            scheduler.add(command.request_id, array("I", command.prompt), command.sampling)
        else:
            scheduler.abort(command.request_id)


if __name__ == "__main__":
    run_child(main)
