"""Tiny checkpoints in float32 against transformers. Contexts are long enough that selection drops tokens."""

import copy
import functools

import pytest
import torch

from pronk_engine.parallel import share
from pronk_engine.runner import loading
from pronk_engine.runner.device import Device
from pronk_engine.weights.reader import Weights
from tests import releases
from tests.engine.checkpoints import (
    Fp8Blocks,
    load_reference,
    pack_entries,
    random_tokens,
    reference_logprobs,
    tiny_deepseek,
    tiny_glm,
    tiny_minimax,
    write_checkpoint,
    write_deepseek_twin,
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
    "minimax": tiny_minimax(),
    # One KV head for two ranks, blocks that straddle pages, and sparse attention before a dense MLP and vice versa.
    "minimax-odd": tiny_minimax(
        hidden=72,
        heads=6,
        kv_heads=1,
        dim=24,
        width=40,
        block=10,
        top=3,
        sparse={"sparse_attention_freq": [1, 0, 1]},
        partial_rotary_factor=0.25,
        rotary_dim=6,
        num_local_experts=5,
        num_experts_per_tok=3,
    ),
    "minimax-mxfp8": tiny_minimax(hidden=160, heads=4, kv_heads=2, dim=48, block=16, top=2, layers=2),
    "deepseek": tiny_deepseek(),
    # Pro's order of layers, a window that is no power of two, and two of four groups on each rank.
    "deepseek-odd": tiny_deepseek(
        hidden=72,
        heads=12,
        groups=4,
        dim=32,
        rotary=8,
        width=40,
        ratios=(128, 4, 0),
        sliding_window=21,
        o_lora_rank=24,
        q_lora_rank=56,
        num_hash_layers=2,
        n_routed_experts=6,
        num_experts_per_tok=3,
    ),
    "llama": releases.SMOLLM2
    | SMALL
    | {"num_attention_heads": 4, "num_key_value_heads": 1, "tie_word_embeddings": False, "rope_scaling": LLAMA3_ROPE},
    "granite": releases.GRANITE | SMALL | {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 12},
}
MINIMAX = [name for name in CONFIGS if name.startswith("minimax")]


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


@pytest.mark.parametrize("chunk", [pytest.param(1, marks=pytest.mark.slow), 37, 512])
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


# MiniMax's ranks are in test_parallel.py. There and in the server's tests, each architecture runs as processes too.
@pytest.mark.parametrize("tiny", [name for name in CONFIGS if name not in MINIMAX], indirect=True)
def test_two_ranks_match_transformers(tiny):
    [reply] = InProcess(tiny.folder, 2).generate([random_tokens(100)], 10, prompt_logprobs=0)

    assert len(reply.logprobs) == 109
    tiny.check(reply.tokens, reply.logprobs)


@pytest.mark.parametrize("tiny", MINIMAX, indirect=True)
def test_minimax_drops_blocks_within_the_shortest_of_these_contexts(tiny):
    config, unlimited = tiny.reference.config.text_config, copy.deepcopy(tiny.reference)
    for module in unlimited.modules():
        if hasattr(module, "topk_blocks"):
            module.topk_blocks = 1000
    kept = config.index_block_size * config.index_topk_blocks

    [reply] = InProcess(tiny.folder).generate([random_tokens(50)], 10, prompt_logprobs=0)

    apart = (torch.tensor(reply.logprobs) - reference_logprobs(unlimited, reply.tokens)).abs()
    assert apart[:kept].max() < 1e-3
    assert apart[kept:].mean() > 0.02


def test_an_fp8_cache_rounds_what_minimax_caches_in_its_sparse_layers(build):
    tiny = build("minimax")
    engine = InProcess(tiny.folder, kv_cache_dtype="fp8", max_num_batched_tokens=37)

    [reply] = engine.generate([random_tokens(90)], 10, prompt_logprobs=0)

    with Fp8Blocks():
        rounded = reference_logprobs(tiny.reference, reply.tokens)
    ours, exact = torch.tensor(reply.logprobs), reference_logprobs(tiny.reference, reply.tokens)
    # The median, since a value on the edge between two FP8 codes may round either way.
    assert (ours - rounded).abs().median() < 1e-3
    assert (ours - exact).abs().median() > 5e-3
    assert engine.runner.cache.page_bytes == 16 * 32 * (8 * 4 + 2 * (8 + 1))  # the dense layer's stays in float32


def test_mxfp8_weights_kept_in_8_bits_as_on_a_gpu_match_transformers(tmp_path, monkeypatch):
    raw = tiny_minimax(256, heads=2, kv_heads=1, dim=128, width=128, block=128, top=2, layers=2, num_local_experts=3)
    plain = write_checkpoint(tmp_path / "plain", raw)
    folder = write_fp8_twin(plain, tmp_path / "mxfp8")
    monkeypatch.setattr(Device, "page_size", 128)
    monkeypatch.setattr(loading, "Weights", lambda *fields, **more: Weights(*fields[:4], True, *fields[5:], **more))
    engine = InProcess(folder)

    [reply] = engine.generate([random_tokens(400)], 3, prompt_logprobs=0)

    dense, mlp, sparse, moe = engine.runner.model.sublayers
    matrices = dense.projection, dense.out, mlp.gate_up, mlp.down, sparse.projection, sparse.out, moe.gate_up, moe.down
    assert all(matrix.mx and matrix.values.dtype == torch.float8_e4m3fn for matrix in matrices)
    assert moe.down.scales.stride()[:2] == (256, 1)
    assert moe.gate_up.scales.stride() == (256, 1, 4 * 256)
    assert (torch.tensor(reply.logprobs) - reference_logprobs(load_reference(plain), reply.tokens)).abs().max() < 1e-3


def test_deepseek_drops_entries_within_the_shortest_of_these_contexts(build):
    tiny = build("deepseek")
    unlimited = copy.deepcopy(tiny.reference)
    for module in unlimited.modules():
        if hasattr(module, "index_topk"):
            module.index_topk = 1000

    [reply] = InProcess(tiny.folder).generate([random_tokens(50)], 10, prompt_logprobs=0)

    apart = (torch.tensor(reply.logprobs) - reference_logprobs(unlimited, reply.tokens)).abs()
    assert apart[:35].max() < 1e-3
    assert apart[35:].mean() > 0.02


@pytest.mark.parametrize("experts", ["fp4", "fp8"])
def test_quantised_deepseek_matches_its_dequantised_twin_on_any_split(tmp_path, monkeypatch, experts):
    monkeypatch.setattr(share, "SPLIT_TOKENS", 8)
    plain = write_checkpoint(
        tmp_path / "plain", tiny_deepseek(heads=8, groups=4, width=256, ratios=(4, 128), n_routed_experts=4)
    )
    folder = write_deepseek_twin(plain, tmp_path / experts, experts)
    reference = load_reference(plain)

    for ranks, expert_parallel in (1, False), (2, False), (4, True):
        engine = InProcess(folder, ranks, enable_expert_parallel=expert_parallel, max_num_batched_tokens=71)
        [reply] = engine.generate([random_tokens(140)], 4, prompt_logprobs=0)

        assert (torch.tensor(reply.logprobs) - reference_logprobs(reference, reply.tokens)).abs().max() < 1e-3


def test_a_packed_cache_rounds_deepseeks_entries_but_not_their_rotary_channels(build):
    tiny = build("deepseek")
    pack_entries(rounding := copy.deepcopy(tiny.reference))

    [reply] = InProcess(tiny.folder, kv_cache_dtype="fp8").generate([random_tokens(140)], 10, prompt_logprobs=0)

    ours = torch.tensor(reply.logprobs)
    # The median, since a value on the edge between two FP8 codes may round either way.
    assert (ours - reference_logprobs(rounding, reply.tokens)).abs().median() < 1e-4
    assert (ours - reference_logprobs(tiny.reference, reply.tokens)).abs().median() > 1e-3
