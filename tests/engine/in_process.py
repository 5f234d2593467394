"""The real scheduler and runner in the test's own process, with two steps in flight as on a GPU."""

import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from unittest.mock import patch

import torch
from msgspec.structs import replace

from pronk_engine import EngineConfig, SamplingParams
from pronk_engine.parallel.group import Group
from pronk_engine.runner import loading
from pronk_engine.runner.runner import Runner
from pronk_engine.scheduler import Scheduler


def make_runner(model, rank=0, rendezvous="", **options):
    return Runner(EngineConfig(str(model), **{"device": "cpu"} | options), rank, rendezvous, lambda *progress: None)


class ThreadGroup(Group):
    """Real collectives among threads, which start much sooner than processes."""

    def __init__(self, rank, board, barrier):
        super().__init__(rank, len(board))
        self.token_rank, self.board, self.barrier = rank, board, barrier

    def exchange(self, x):
        self.board[self.rank] = x.clone()
        self.barrier.wait()
        everyone = list(self.board)
        self.barrier.wait()
        return everyone

    def all_reduce(self, x):
        return sum(self.exchange(x))

    def all_gather(self, x):
        return torch.cat(self.exchange(x), 1)

    def reduce_scatter(self, x):
        return self.all_reduce(x).chunk(self.size)[self.rank]

    def gather_rows(self, parts):
        return [torch.cat(self.exchange(part)) for part in parts]


class ThreadRanks:
    """Stands in for one runner, and runs each step on all ranks."""

    def __init__(self, model, ranks, **options):
        board, barrier = [None] * ranks, threading.Barrier(ranks, timeout=60)
        with patch.object(loading, "join_group", lambda _, rank, *__: ThreadGroup(rank, board, barrier)):
            self.runners = [make_runner(model, rank, tensor_parallel_size=ranks, **options) for rank in range(ranks)]
        self.capacity = self.runners[0].capacity

    def launch(self, step, masks=dict):
        known = masks() if step.masked else {}
        with ThreadPoolExecutor(len(self.runners)) as pool:
            first, *_ = pool.map(lambda runner: runner.launch(step, lambda: known), self.runners)
        return first


class Reply:
    def __init__(self, prompt, outputs):
        assert [output.error for output in outputs] == [None] * len(outputs)
        prefill = outputs[0].prefill
        self.tokens = [*prompt, *(output.token for output in outputs)]
        self.logprobs = [entry.logprob for entry in [*(prefill.logprobs or []), *(o.logprobs for o in outputs)]]
        self.tops = [output.logprobs.top for output in outputs]
        self.cached_tokens, self.finish_reason = prefill.cached_tokens, outputs[-1].finish_reason


class InProcess:
    def __init__(self, model, ranks=1, **options):
        self.runner = make_runner(model, **options) if ranks == 1 else ThreadRanks(model, ranks, **options)
        self.backoff = options.get("speculative_backoff", True)
        self.ids = count()
        self.restart()

    def restart(self, **limits):
        """Starts a new scheduler, which knows of nothing cached. `limits` may lower the runner's capacity."""
        self.scheduler = Scheduler(replace(self.runner.capacity, steps_in_flight=2, **limits), backoff=self.backoff)

    def generate(self, prompts, max_tokens, **sampling):
        """Each reply has the whole sequence, and the log-probabilities of as much of its end as was asked for."""
        params = SamplingParams(max_tokens=max_tokens, ignore_eos=True, logprobs=0, seed=1, **sampling)
        return self.run([(prompt, params) for prompt in prompts])

    def run(self, requests):
        """The same for requests that differ. Each is a prompt, its sampling parameters and perhaps a constraint."""
        return [Reply(prompt, own) for (prompt, *_), own in zip(requests, self.outputs(requests), strict=True)]

    def outputs(self, requests):
        """Each request's, whether it fails or not."""
        outputs, waits = {next(self.ids): [] for _ in requests}, deque()
        for request_id, request in zip(outputs, requests, strict=True):
            self.scheduler.add(request_id, *request)

        def complete():
            for output in self.scheduler.complete(waits.popleft()()):
                outputs[output.request_id].append(output)

        def masks():
            while waits:
                complete()
            made, failures = self.scheduler.masks()
            assert not failures
            return made

        while True:
            while step := self.scheduler.plan():
                waits.append(self.runner.launch(step, masks))
            if not waits:
                return list(outputs.values())
            complete()
