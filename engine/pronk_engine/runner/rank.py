"""A rank's process: builds a Runner, and launches the steps that the scheduler sends."""

import selectors
import threading
from collections.abc import Callable
from queue import Queue

from pronk_engine.channel import Channel, stay_awake
from pronk_engine.child import calm_collector, reporting_failure, run_child
from pronk_engine.config import own_ranks
from pronk_engine.messages import Progress, Ready, StartRank
from pronk_engine.step import Masks, Step, StepResult


def main(parent: Channel, peers: list[Channel]) -> None:
    # Importing torch takes seconds and can fail. By now the parent is watched, and hears of failures.
    from pronk_engine.runner.runner import Runner

    (scheduler,) = peers
    start: StartRank = parent.receive(StartRank)
    reports = start.rank == 0
    launched: Queue[Callable[[], StepResult]] = Queue()

    def progress(stage: str, done: int, total: int) -> None:
        if start.rank == own_ranks(start.config).start:
            parent.send(Progress(stage, done, total))

    def collect() -> None:
        with reporting_failure(parent):
            while True:
                wait = launched.get()  # kept until after the send, since freeing its tensors calls the driver
                result = wait()
                if reports:
                    scheduler.send(result)
                launched.task_done()

    runner = Runner(start.config, start.rank, start.rendezvous, progress)
    # Results are awaited on another thread, so that this one can launch the next step meanwhile.
    threading.Thread(target=collect, name="results", daemon=True).start()
    calm_collector()
    parent.send(Ready(runner.capacity, runner.notes) if reports else Ready(None))
    selector = selectors.PollSelector()
    selector.register(scheduler, selectors.EVENT_READ)
    while True:
        if runner.capacity.steps_in_flight > 1:
            stay_awake(selector, lambda: launched.unfinished_tasks)
        launched.put(runner.launch(scheduler.receive(Step), lambda: scheduler.receive(Masks)))


if __name__ == "__main__":
    run_child(main)
