"""Ready means ready: after it, nothing compiles and no memory runs out, here or after a restart."""

import gc
import json
import random

import pytest
import torch
import triton

from pronk_engine import MAX_LOGPROBS, Engine, EngineConfig, SamplingParams
from tests import releases
from tests.engine.checkpoints import random_tokens
from tests.engine.in_process import InProcess

pytestmark = pytest.mark.gpu

MEMORY, LONGEST = 21 * 2**30, 262_144  # in bytes, which the cache fills; and in tokens
MODELS = {
    "glm": (releases.glm(num_hidden_layers=4), 0),
    "glm-drafts": (releases.glm(num_hidden_layers=4), 3),
    "minimax": (releases.minimax(num_hidden_layers=3), 0),
    "deepseek": (releases.deepseek(num_hidden_layers=4), 0),
}
EXTRAS = [
    {"temperature": 0},
    {"top_p": 0.9},
    {"top_k": 40, "min_p": 0.01},
    {"presence_penalty": 0.5, "repetition_penalty": 1.1, "logit_bias": {7: 2.0}},
    {"logprobs": MAX_LOGPROBS, "min_tokens": 2},
    {"logprobs": 3, "prompt_logprobs": 1},
]


def traffic(limits):
    """Lists of prompt lengths that arrive together."""
    rng, seqs, tokens = random.Random(0), limits.max_num_seqs, limits.max_num_batched_tokens
    yield from ([1] * seqs, [tokens], [tokens // seqs] * (2 * seqs), [2] * (seqs - 1) + [3 * tokens + 1])
    yield [limits.max_model_len - 8, *range(1, seqs)]
    for _ in range(12):
        yield [int(2 ** rng.uniform(0, 14)) for _ in range(int(2 ** rng.uniform(0, 6)))]


@pytest.fixture
def share():
    """The part of the card that is `MEMORY`. Until the test ends, torch refuses to allocate more."""
    share = MEMORY / torch.cuda.mem_get_info()[1]
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(share)
    yield share
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("name", MODELS)
def test_traffic_up_to_the_limits_compiles_nothing_and_stays_in_its_share(name, tmp_path, monkeypatch, share):
    raw, drafts = MODELS[name]
    (tmp_path / "config.json").write_text(json.dumps(raw))
    options = {"load_format": "dummy", "simulate_tp": 4, "num_speculative_tokens": drafts, "max_model_len": LONGEST}
    engine, compiled = InProcess(tmp_path, device="cuda", gpu_memory_utilization=share, **options), []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **info: compiled.append(info["repr"]))
    rng = random.Random(1)

    for lengths in traffic(engine.runner.capacity):
        extras = [rng.choice(EXTRAS if length < 20_000 else EXTRAS[:-1]) for length in lengths]
        prompts = [random_tokens(length, seed=rng.randrange(50)) for length in lengths]  # some start alike
        params = [SamplingParams(max_tokens=8, ignore_eos=True, **extra) for extra in extras]
        for outputs in engine.outputs(list(zip(prompts, params, strict=True))):
            assert [output.error for output in outputs] == [None] * 8

    assert compiled == []


def test_a_restart_finds_every_kernel_in_the_cache_folder(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(releases.SMOLLM2 | {"num_hidden_layers": 1}))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(cache := tmp_path / "kernels"))
    config = EngineConfig(str(tmp_path), "cuda", load_format="dummy", max_num_seqs=8, num_gpu_blocks_override=64)
    listings = []

    for _ in range(2):
        with Engine(config) as engine:
            listings.append({path: path.stat().st_mtime_ns for path in cache.rglob("*.*")})
            engine.generate([random_tokens(length) for length in (1, 70, 3000)], SamplingParams(max_tokens=4))

    assert any(path.suffix == ".cubin" for path in listings[0])
    assert listings[0] == listings[1]
