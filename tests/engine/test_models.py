"""Tiny checkpoints in float32 against transformers. GLM's contexts are long enough that selection drops tokens."""

import functools

import pytest
import torch

from pronk_engine import Engine, EngineConfig, SamplingParams
from tests import releases
from tests.engine.checkpoints import (
    load_reference,
    random_tokens,
    reference_logprobs,
    tiny_glm,
    write_checkpoint,
    write_fp8_twin,
)
from tests.engine.in_process import InProcess

SMALL = {"vocab_size": 511, "hidden_size": 96, "intermediate_size": 48, "num_hidden_layers": 2}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
CONFIGS = {
    "glm": tiny_glm(),
    "glm-odd": tiny_glm(
        hidden=72,
        heads=6,
        linear_heads=2,
        linear_dim=32,
        width=40,
        pool=8,
        layers=8,
        v_head_dim=24,
        q_lora_rank=56,
        n_routed_experts=6,
        num_experts_per_tok=3,
    ),
    "glm-fp8": tiny_glm(hidden=192, heads=2, width=256, dim=128, layers=4, n_routed_experts=4),
    "llama": releases.SMOLLM2
    | SMALL
    | {"num_attention_heads": 4, "num_key_value_heads": 1, "tie_word_embeddings": False, "rope_scaling": LLAMA3_ROPE},
    "granite": releases.GRANITE | SMALL | {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 12},
}


class Tiny:
    def __init__(self, name, folder):
        self.folder = plain = write_checkpoint(folder / "plain", CONFIGS[name])
        if name.endswith("fp8"):
            self.folder = write_fp8_twin(plain, folder / "fp8")
        self.reference = load_reference(plain)

    def check(self, tokens, logprobs):
        want = reference_logprobs(self.reference, tokens)[-len(logprobs) :]
        assert (torch.tensor(logprobs) - want).abs().max() < 1e-3


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    return functools.cache(lambda name: Tiny(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(params=CONFIGS)
def tiny(request, build):
    return build(request.param)


@pytest.mark.parametrize("chunk", [1, 37, 512])
def test_any_chunk_size_matches_transformers(tiny, chunk):
    engine = InProcess(tiny.folder, max_num_batched_tokens=chunk)

    [reply] = engine.generate([random_tokens(50 if chunk == 1 else 290)], 10, prompt_logprobs=0)

    assert len(reply.logprobs) == len(reply.tokens) - 1
    tiny.check(reply.tokens, reply.logprobs)


def test_batch_mates_and_preemption_change_nothing(tiny):
    engine = InProcess(tiny.folder, max_num_batched_tokens=29, num_gpu_blocks_override=12)
    prompts = [random_tokens(length, seed=length) for length in (45, 1, 30, 62)]

    replies = engine.generate(prompts, 50, prompt_logprobs=0)

    assert engine.scheduler.stats.preemptions > 0
    for reply in replies:
        tiny.check(reply.tokens, reply.logprobs)


def test_a_prefix_hit_changes_nothing(tiny):
    engine, prompt = InProcess(tiny.folder), random_tokens(90)
    [first] = engine.generate([prompt], 12)

    [again] = engine.generate([prompt], 5)
    [next_turn] = engine.generate([first.tokens + random_tokens(9, seed=1)], 5)
    engine.generate([prompt[:50] + random_tokens(40, seed=2)], 1)  # shows where prompts part
    [forked] = engine.generate([prompt[:50] + random_tokens(40, seed=3)], 5)

    assert [again.cached_tokens, next_turn.cached_tokens, forked.cached_tokens] == [80, 96, 48]
    for reply in (again, next_turn, forked):
        tiny.check(reply.tokens, reply.logprobs)


def test_two_ranks_match_transformers(tiny):
    prompt, sampling = random_tokens(100), SamplingParams(max_tokens=10, ignore_eos=True, logprobs=0, prompt_logprobs=0)

    with Engine(EngineConfig(str(tiny.folder), device="cpu", tensor_parallel_size=2)) as engine:
        [reply] = engine.generate([prompt], sampling)

    tiny.check(prompt + reply.tokens, [entry.logprob for entry in reply.prompt_logprobs + reply.logprobs])
