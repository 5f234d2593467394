"""The real scheduler and runner in the test's own process, with two steps in flight as on a GPU."""

from collections import deque
from itertools import count

from msgspec.structs import replace

from pronk_engine import EngineConfig, SamplingParams
from pronk_engine.runner.runner import Runner
from pronk_engine.scheduler import Scheduler


def make_runner(model, **options):
    return Runner(EngineConfig(str(model), **{"device": "cpu"} | options), 0, "", lambda stage, done, total: None)


class Reply:
    def __init__(self, prompt, outputs):
        assert [output.error for output in outputs] == [None] * len(outputs)
        prefill = outputs[0].prefill
        self.tokens = [*prompt, *(output.token for output in outputs)]
        self.logprobs = [entry.logprob for entry in [*(prefill.logprobs or []), *(o.logprobs for o in outputs)]]
        self.cached_tokens = prefill.cached_tokens


class InProcess:
    def __init__(self, model, **options):
        self.runner = make_runner(model, **options)
        self.scheduler = Scheduler(replace(self.runner.capacity, steps_in_flight=2))
        self.ids = count()

    def generate(self, prompts, max_tokens, **sampling):
        """Each reply has the whole sequence, and the log-probabilities of as much of its end as was asked for."""
        params = SamplingParams(max_tokens=max_tokens, ignore_eos=True, logprobs=0, seed=1, **sampling)
        outputs = {next(self.ids): [] for _ in prompts}
        for request_id, prompt in zip(outputs, prompts, strict=True):
            self.scheduler.add(request_id, prompt, params)
        waits = deque()
        while True:
            while step := self.scheduler.plan():
                waits.append(self.runner.launch(step))
            if not waits:
                return list(map(Reply, prompts, outputs.values()))
            for output in self.scheduler.complete(waits.popleft()()):
                outputs[output.request_id].append(output)
