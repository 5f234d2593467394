"""The scheduler's process: takes the caller's commands and rank 0's results, and sends out steps."""

import selectors

from pronk_engine.channel import Channel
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

    while True:
        outputs: list[Output] = []
        for key, _ in selector.select():
            if key.fileobj is not caller:
                outputs = scheduler.complete(ranks[0].receive(StepResult))
                continue
            for command in caller.receive(list[Command]):
                if isinstance(command, Submit):
                    scheduler.add(command.request_id, command.prompt, command.sampling)
                else:
                    scheduler.abort(command.request_id)
        # These sends cannot deadlock: the ranks and the caller each read on a thread that does not write.
        while (step := scheduler.plan()) is not None:
            for rank in ranks:
                rank.send(step)
        stats = scheduler.stats
        if outputs or stats != reported:
            caller.send(Report(outputs, stats))
            reported = stats


if __name__ == "__main__":
    run_child(main)
