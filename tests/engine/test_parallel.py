"""Batches whose tokens are split among the ranks."""

import json
import math

import pytest
import torch

from pronk_engine import Engine, EngineConfig, SamplingParams
from pronk_engine.parallel.group import Group
from pronk_engine.parallel.share import Share
from pronk_kernels.layout import Span
from tests.engine.checkpoints import (
    load_reference,
    random_tokens,
    reference_logprobs,
    tiny_glm,
    tiny_minimax,
    write_checkpoint,
    write_fp8_twin,
)
from tests.engine.in_process import InProcess
from tests.kernels.cases import DEVICE, make_layout


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_split_batches_match_transformers(ranks, tmp_path):
    raw = tiny_glm(72, 6, 6, width=48, layers=4, intermediate_size=96, max_position_embeddings=2048)
    folder, chunk = write_checkpoint(tmp_path / "model", raw), 1031  # which divides by neither
    # Alone, the first prompt takes a full chunk, whose MLA splits the heads, and then one that divides by both, whose
    # MLA keeps the tokens split. The others share their batches.
    prompts = [random_tokens(length, seed=length) for length in (chunk + 516, 300, 290)]
    sampling = SamplingParams(max_tokens=3, ignore_eos=True, logprobs=0, prompt_logprobs=0)

    with Engine(EngineConfig(str(folder), "cpu", tensor_parallel_size=ranks, max_num_batched_tokens=chunk)) as engine:
        replies = engine.generate(prompts[:1], sampling) + engine.generate(prompts[1:], sampling)
        # Unscored, so the last layer skips all but their last tokens. One resumes from the first prompt's snapshot.
        prompts += [random_tokens(101), prompts[0] + random_tokens(300), random_tokens(350, seed=3)]
        replies += engine.generate(prompts[3:], SamplingParams(max_tokens=3, ignore_eos=True, logprobs=0))

    assert replies[4].cached_tokens == 1536
    reference = load_reference(folder)
    for prompt, reply in zip(prompts, replies, strict=True):
        got = torch.tensor([entry.logprob for entry in (reply.prompt_logprobs or []) + reply.logprobs])
        assert (got - reference_logprobs(reference, prompt + reply.tokens)[-len(got) :]).abs().max() < 1e-3


@pytest.mark.parametrize(("ranks", "kv_heads", "mxfp8"), [(2, 4, False), (4, 2, True), (8, 4, False)])
def test_minimax_matches_transformers_with_fewer_or_more_ranks_than_kv_heads(ranks, kv_heads, mxfp8, tmp_path):
    raw = tiny_minimax(kv_heads=kv_heads, width=128, num_local_experts=4, max_position_embeddings=1024)
    folder = plain = write_checkpoint(tmp_path / "plain", raw)
    if mxfp8:
        folder = write_fp8_twin(plain, tmp_path / "mxfp8")
    # A full chunk is split, though not evenly. What is left of a prompt, and every decode, is not.
    engine = InProcess(folder, ranks, max_num_batched_tokens=531, num_gpu_blocks_override=100)

    replies = engine.generate([random_tokens(560), random_tokens(70, seed=1)], 3, prompt_logprobs=0)
    # Unscored, so the last layer skips all but their last tokens.
    for prompt in random_tokens(520, seed=2), random_tokens(560) + random_tokens(9):
        replies += engine.generate([prompt], 3)

    assert replies[-1].cached_tokens == 560
    reference = load_reference(plain)
    for reply in replies:
        want = reference_logprobs(reference, reply.tokens)[-len(reply.logprobs) :]
        assert (torch.tensor(reply.logprobs) - want).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("ranks", "counts", "tokens"),
    [
        (4, [1024], slice(768, 1024)),
        (4, [1, 1020], slice(768, 1021)),
        (4, [511], slice(0, 511)),
        (4, [1] * 512, slice(0, 512)),  # decodes
        (1, [1024], slice(0, 1024)),
        (32, [513], slice(0, 513)),  # the last share would be empty
    ],
)
def test_a_simulated_rank_takes_the_last_share_of_a_large_prefill(ranks, counts, tokens):
    layout, _ = make_layout([Span(1 + index, 0, count) for index, count in enumerate(counts)], padding=0)
    x = torch.randn(sum(counts), 8, device=DEVICE)

    share = Share(Group(0, ranks), layout, may_split=True)

    assert share.tokens == tokens
    assert share.reduce(x).shape == share.take(x).shape == x[tokens].shape
    assert share.gather(share.take(x)).shape == x.shape


def test_a_simulated_rank_never_spreads_padding():
    layout, _ = make_layout([Span(1, 0, 700)], padding=324)
    x = torch.randn(1024, 8, device=DEVICE)
    x[700:] = torch.nan

    share = Share(Group(0, 4), layout, may_split=True)

    assert share.gather(share.reduce(x)).isfinite().all()
    assert share.live.all()


def test_a_split_batch_sends_each_half_of_an_all_reduce_apart(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(tiny_glm(vocab_size=512, max_position_embeddings=1024)))
    engine = InProcess(tmp_path, load_format="dummy", simulate_tp=4, max_num_batched_tokens=512)
    group, sent = engine.runner.group, []
    group._model = sent.append

    [reply] = engine.generate([random_tokens(512)], 1)

    assert math.isfinite(reply.logprobs[0])
    assert sent[:4] == [3 / 4 * 512 * 128 * 4] * 4  # the first layer: KDA, then a dense MLP
