"""The public API, against real processes and a tiny model with dummy weights."""

import json
import math
import os
import signal
import subprocess
import sys
import threading
import time
from array import array
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np
import psutil
import pytest
from msgspec.structs import replace

from pronk_engine import (
    ContextLengthExceeded,
    Engine,
    EngineConfig,
    EngineError,
    InvalidRequest,
    Output,
    SamplingParams,
    StartupError,
)

VOCABULARY = 1024
CONTEXT = 2**18
TINY_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "max_position_embeddings": CONTEXT,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "eos_token_id": 2,
}
SHORT = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True)
ENDLESS = SamplingParams(ignore_eos=True)
PATIENCE = 120  # seconds; only a hang should reach it


@pytest.fixture(scope="module")
def config(tmp_path_factory) -> EngineConfig:
    folder = tmp_path_factory.mktemp("llama")
    (folder / "config.json").write_text(json.dumps(TINY_LLAMA))
    return EngineConfig(
        str(folder),
        device="cpu",
        load_format="dummy",
        max_model_len=CONTEXT,
        max_num_seqs=4,
        max_num_batched_tokens=64,
    )


@pytest.fixture(scope="module")
def engine(config):
    with ThreadPoolExecutor(1) as thread:  # which then ends, and must not take the children with it
        started = thread.submit(Engine, config).result()
    with started:
        yield started
        assert started.failure is None


def eventually(condition) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def submit(engine: Engine, prompt, sampling: SamplingParams) -> tuple[int, SimpleQueue[Output]]:
    outputs: SimpleQueue[Output] = SimpleQueue()
    return engine.submit(prompt, sampling, outputs.put), outputs


def last_of(outputs: SimpleQueue[Output]) -> Output:
    while (output := outputs.get(timeout=PATIENCE)).error is None and output.finish_reason is None:
        pass
    return output


def is_idle(engine: Engine) -> bool:
    return (engine.stats.running, engine.stats.waiting, engine.stats.pages_in_use) == (0, 0, 0)


def is_gone(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def children() -> set[psutil.Process]:
    return set(psutil.Process().children())


def running(module: str, processes) -> list[psutil.Process]:
    return [process for process in processes if f"pronk_engine.{module}" in process.cmdline()]


def test_a_batch_equals_its_requests_alone(engine: Engine) -> None:
    prompts = [list(range(length, 2 * length)) for length in (1, 5, 70, 33, 9, 2)]

    together = engine.generate(prompts, SHORT)

    assert [reply.tokens for reply in together] == [engine.generate([prompt], SHORT)[0].tokens for prompt in prompts]
    assert {(len(reply.tokens), reply.finish_reason, reply.logprobs) for reply in together} == {(4, "length", None)}
    assert is_idle(engine)


def test_each_prompt_may_have_its_own_sampling(engine: Engine) -> None:
    scored, sampled = engine.generate(
        [range(5), np.arange(5)], [SamplingParams(max_tokens=0, prompt_logprobs=1), replace(SHORT, logprobs=3)]
    )

    assert (scored.tokens, len(scored.prompt_logprobs)) == ([], 4)
    assert [logprobs.top[0][0] for logprobs in sampled.logprobs] == sampled.tokens
    with pytest.raises(ValueError, match="2 prompts but 1"):
        engine.generate([[1], [2]], [SHORT])


def test_a_repeated_prompt_is_reused_and_counted(engine: Engine) -> None:
    page_size, before = engine.capacity.page_size, engine.stats
    prompt = [500] * (page_size + 1)

    first, second = (engine.generate([prompt], SHORT)[0] for _ in range(2))

    assert (first.cached_tokens, second.cached_tokens, second.tokens) == (0, page_size, first.tokens)
    assert engine.stats.prefix_hits - before.prefix_hits == page_size
    assert engine.stats.prefix_queries - before.prefix_queries == 2 * len(prompt)


def test_any_integer_is_a_seed(engine: Engine) -> None:
    samplings = [replace(SHORT, temperature=5, seed=seed) for seed in (-1, 2**63 - 1, 2**200 - 1, 0)]

    negative, largest, huge, other = (reply.tokens for reply in engine.generate([[7]] * 4, samplings))

    assert negative == largest == huge != other


def test_the_first_output_times_the_prefill(engine: Engine) -> None:
    submitted_at = time.monotonic()
    _, outputs = submit(engine, [1, 2, 3], SHORT)
    prefill = outputs.get(timeout=PATIENCE).prefill

    assert submitted_at <= prefill.started_at <= prefill.finished_at <= time.monotonic()
    assert last_of(outputs).prefill is None


def test_an_abort_ends_the_outputs_and_frees_the_pages(engine: Engine) -> None:
    requests = [submit(engine, [first], ENDLESS) for first in range(6)]
    eventually(lambda: (engine.stats.running, engine.stats.waiting) == (4, 2))

    for request_id, _ in requests * 2:
        engine.abort(request_id)
    delivered = [outputs.qsize() for _, outputs in requests]

    eventually(lambda: is_idle(engine))
    assert [outputs.qsize() for _, outputs in requests] == delivered


def test_a_deliver_that_raises_ends_its_own_request_alone(engine: Engine, caplog) -> None:
    engine.submit([1], ENDLESS, lambda output: 1 / 0)
    engine.submit([1], ENDLESS, sys.exit)

    assert len(engine.generate([[1]], SHORT)[0].tokens) == 4
    eventually(lambda: is_idle(engine))
    assert caplog.text.count("ZeroDivisionError") == 1


def test_huge_prompts_are_submitted_while_the_scheduler_reads_nothing(engine: Engine) -> None:
    (scheduler,) = running("scheduler.process", children())
    scheduler.suspend()
    try:
        ids = [submit(engine, [1000] * (CONTEXT - 4), SHORT)[0] for _ in range(3)]
    finally:
        scheduler.resume()

    eventually(lambda: engine.stats.running + engine.stats.waiting == 3)
    for request_id in ids:
        engine.abort(request_id)
    assert len(engine.generate([[1]], SHORT)[0].tokens) == 4


def test_a_slow_deliver_does_not_block_submit(engine: Engine) -> None:
    entered, proceed = threading.Event(), threading.Event()
    engine.submit([1], SHORT, lambda output: (entered.set(), proceed.wait(PATIENCE)))
    assert entered.wait(PATIENCE)

    _, outputs = submit(engine, [2], SHORT)

    assert outputs.empty()
    proceed.set()
    assert last_of(outputs).finish_reason == "length"


BAD_SAMPLING = {
    "max_tokens": [-1, 1.5, True, "4", 10**5000],
    "min_tokens": [-1, None, 5],
    "temperature": [-0.1, math.nan, math.inf, 10**400, "1", None],
    "top_p": [-0.1, 1.1, math.nan],
    "top_k": [-2, 2.0, 2**64],
    "min_p": [-0.1, 1.1],
    "seed": [1.5, "1"],
    "presence_penalty": [2.1, math.nan],
    "frequency_penalty": [-2.1, -math.inf],
    "repetition_penalty": [0, 1e-300, 1e300],
    "logit_bias": [{VOCABULARY: 1}, {-1: 1}, {"1": 1}, {1: math.nan}, {1: 101}, {1: "1"}, [1], None],
    "stop_token_ids": [(VOCABULARY,), (-1,), (1.0,), 1, None],
    "ignore_eos": [1, None],
    "logprobs": [-1, 21, True],
    "prompt_logprobs": [-1, 21],
    "grammar": [1, b"start: /a/", {"type": "object"}],
}


@pytest.mark.parametrize("param", SamplingParams.__struct_fields__)
def test_bad_sampling_is_refused_by_name(engine: Engine, param: str) -> None:
    for value in BAD_SAMPLING[param]:
        with pytest.raises(InvalidRequest, match=param) as caught:
            submit(engine, [1], replace(SHORT, **{param: value}))
        assert caught.value.param == param


@pytest.mark.parametrize("prompt", [[], None, 5, "text", [1.0], [[1]], [-1], [VOCABULARY], [2**70], [None]])
def test_a_bad_prompt_is_refused(engine: Engine, prompt) -> None:
    with pytest.raises(InvalidRequest) as caught:
        engine.check(prompt, SHORT)
    assert caught.value.param == "prompt"


def test_any_sequence_of_ids_is_a_prompt_and_check_returns_a_copy(engine: Engine) -> None:
    ids = [1, 0, 0, 0]
    packed = engine.check(ids, SHORT)

    for prompt in (bytes(ids), tuple(ids), np.array(ids), array("q", ids), packed):
        assert list(engine.check(prompt, SHORT)) == ids
    assert engine.check(packed, SHORT) is not packed
    assert engine.generate([packed], SHORT)[0].tokens == engine.generate([ids], SHORT)[0].tokens
    packed[0] = VOCABULARY
    with pytest.raises(InvalidRequest):
        submit(engine, packed, SHORT)


@pytest.mark.parametrize(
    ("length", "sampling", "param"),
    [
        (CONTEXT + 1, SamplingParams(max_tokens=0), "prompt"),
        (CONTEXT, ENDLESS, "prompt"),
        (CONTEXT - 3, SHORT, "max_tokens"),
        (CONTEXT - 3, SamplingParams(min_tokens=4), "min_tokens"),
    ],
)
def test_a_request_longer_than_the_context_is_refused(engine: Engine, length, sampling, param) -> None:
    with pytest.raises(ContextLengthExceeded, match=f"maximum context length is {CONTEXT} .* {length} ") as caught:
        engine.check([1] * length, sampling)
    assert caught.value.param == param


def test_the_most_extreme_valid_sampling_runs(engine: Engine) -> None:
    extremes = [
        {"temperature": 1e-300},
        {"temperature": 1e-5, "repetition_penalty": 1e-5, "logit_bias": dict.fromkeys(range(VOCABULARY), 100)},
        {"temperature": 1e5, "repetition_penalty": 1e5, "presence_penalty": -2, "frequency_penalty": 2},
        {"temperature": np.float32(1), "top_p": 0, "top_k": 2**63 - 1},
        {"temperature": 1, "top_p": 1e-5, "top_k": -1, "min_p": 1},
        {"min_tokens": 4, "stop_token_ids": [*range(1, VOCABULARY)] * 2, "logprobs": 20, "prompt_logprobs": 20},
    ]

    replies = engine.generate([[0, VOCABULARY - 1]] * len(extremes), [replace(SHORT, **each) for each in extremes])

    assert [len(reply.tokens) for reply in replies] == [4] * len(extremes)


@pytest.mark.parametrize(
    ("options", "flag"),
    [
        ({"max_num_seqs": 0}, "--max-num-seqs"),
        ({"max_num_batched_tokens": -1}, "--max-num-batched-tokens"),
        ({"max_model_len": 2**70}, "--max-model-len"),
        ({"num_gpu_blocks_override": 1.5}, "--num-gpu-blocks-override"),
        ({"tensor_parallel_size": None}, "--tensor-parallel-size"),
        ({"gpu_memory_utilization": 0}, "--gpu-memory-utilization"),
        ({"gpu_memory_utilization": math.nan}, "--gpu-memory-utilization"),
        ({"dtype": "int8"}, "--dtype"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "--kv-cache-dtype"),
        ({"step_timeout": 0}, "--step-timeout"),
        ({"nnodes": 0}, "--nnodes"),
        ({"nnodes": 2, "tensor_parallel_size": 3}, "--tensor-parallel-size"),
        ({"node_rank": 1}, "--node-rank"),
        ({"master_port": 2**16}, "--master-port"),
        ({"master_addr": "10.0.0.1:29501"}, "--master-addr"),
        ({"master_addr": "a..b"}, "--master-addr"),
        ({"simulate_tp": 4, "load_format": "auto"}, "--load-format"),
        ({"simulate_tp": 4, "tensor_parallel_size": 2}, "--tensor-parallel-size"),
    ],
)
def test_a_bad_config_is_refused_by_flag(config: EngineConfig, options: dict, flag: str) -> None:
    with pytest.raises(StartupError, match=f"^{flag} must be"):
        Engine(replace(config, **options))


def test_a_rank_that_cannot_start_gives_one_message_and_leaves_no_process(config, tmp_path, capfd) -> None:
    before = children()

    with pytest.raises(StartupError, match=r"^There is no folder"):
        Engine(replace(config, model=str(tmp_path / "missing")))

    assert children() == before
    assert "Traceback" not in capfd.readouterr().err


def test_an_unexpected_error_in_two_ranks_is_logged_once(config, tmp_path, monkeypatch, caplog) -> None:
    (tmp_path / "torch.py").write_text("raise OSError('a broken install')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    before = children()

    with pytest.raises(StartupError, match=r"^Rank [01] failed with OSError: a broken install$"):
        Engine(replace(config, tensor_parallel_size=2))

    assert children() == before
    assert caplog.text.count("Traceback") == 1


@pytest.mark.parametrize(("module", "ranks"), [("runner.rank", 2), ("scheduler.process", 1)])
def test_a_killed_child_fails_open_requests_and_leaves_no_process(config, module: str, ranks: int) -> None:
    before = children()
    with Engine(replace(config, tensor_parallel_size=ranks, max_num_seqs=1)) as engine:
        (_, active), (_, queued) = submit(engine, [1], ENDLESS), submit(engine, [2], ENDLESS)
        assert active.get(timeout=PATIENCE).token is not None

        max(running(module, children() - before), key=lambda process: process.pid).kill()

        assert last_of(active).error == last_of(queued).error == engine.failure is not None
        with pytest.raises(EngineError):
            submit(engine, [1], SHORT)
        eventually(lambda: children() == before)
        assert is_idle(engine)


@pytest.mark.parametrize(
    ("module", "ranks"), [pytest.param("runner.rank", 2, marks=pytest.mark.slow), ("scheduler.process", 1)]
)
def test_a_stuck_child_fails_the_engine_but_idleness_and_a_slow_caller_do_not(config, module: str, ranks: int) -> None:
    before = children()
    with Engine(replace(config, tensor_parallel_size=ranks, step_timeout=3)) as engine:
        if ranks == 1:
            time.sleep(4.5)
        else:
            engine.submit([1], replace(SHORT, max_tokens=1), lambda output: time.sleep(4.5))
        assert len(engine.generate([[1]], SHORT)[0].tokens) == 4
        _, active = submit(engine, [1], ENDLESS)
        assert active.get(timeout=PATIENCE).token is not None

        max(running(module, children() - before), key=lambda process: process.pid).suspend()

        with pytest.raises(EngineError, match="stuck for 3 s"):
            for _ in range(10 * PATIENCE):  # arrivals keep the scheduler reporting, which is no progress
                submit(engine, [2], SHORT)
                time.sleep(0.1)
        assert last_of(active).error == engine.failure
        eventually(lambda: children() == before)


@pytest.mark.slow
def test_close_fails_open_requests_and_leaves_no_process(config: EngineConfig) -> None:
    before, stages = children(), []
    with Engine(config, lambda stage, done, total: stages.append(stage)) as engine:
        _, outputs = submit(engine, [1], ENDLESS)
    engine.close()

    assert stages and children() == before
    assert "closed" in last_of(outputs).error and engine.failure is None
    with pytest.raises(EngineError, match="closed"):
        engine.generate([[1]], SHORT)


SCRIPT = """
import sys
from pronk_engine import Engine, EngineConfig, SamplingParams

engine = Engine(EngineConfig(sys.argv[1], device="cpu", load_format="dummy", max_model_len=4096))
engine.submit([1], SamplingParams(ignore_eos=True), lambda output: None)
try:
    print("ready", flush=True)
    sys.stdin.read()
except KeyboardInterrupt:
    print(len(engine.generate([[1]], SamplingParams(max_tokens=2, ignore_eos=True))[0].tokens), flush=True)
    sys.stdin.read()
"""


def test_children_survive_ctrl_c_but_not_their_parent(config: EngineConfig, tmp_path) -> None:
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "msgspec.py").write_text("raise ImportError('the working directory shadows a package')")
    with subprocess.Popen(
        [sys.executable, "-P", "script.py", config.model],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits SIG_IGN
    ) as parent:
        assert parent.stdout.readline() == "ready\n", parent.stderr.read()
        orphans = psutil.Process(parent.pid).children()

        os.killpg(parent.pid, signal.SIGINT)
        assert parent.stdout.readline() == "2\n"
        running("runner.rank", orphans)[0].suspend()  # so that it could not end itself
        parent.kill()

        assert len(orphans) == 2
        eventually(lambda: all(map(is_gone, orphans)))
        assert "Traceback" not in parent.stderr.read()
