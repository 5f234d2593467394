"""Speculative decoding on the GPU: graphs against eager launches, and bfloat16 against float32."""

import json

import pytest
import triton

from pronk_engine import Engine, EngineConfig, SamplingParams
from tests import releases
from tests.engine.checkpoints import random_tokens, write_checkpoint, write_drafting_twin
from tests.engine.draft_reference import DraftReference, DraftSpy
from tests.engine.in_process import InProcess
from tests.engine.test_gpu_runner import SMALL_GLM, gap

pytestmark = pytest.mark.gpu

DRAFTS = {"num_speculative_tokens": 3, "speculative_backoff": False}
# Of root mean square errors. On this checkpoint bfloat16 gives under 0.01, and a wrong rollback over 0.04.
TOLERANCE = 0.02


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    parent = tmp_path_factory.mktemp("glm")
    return write_drafting_twin(write_checkpoint(parent / "plain", SMALL_GLM), parent / "drafting", "some")


@pytest.fixture(scope="module")
def reference(folder):
    return DraftReference(folder)


def sampling(seed, max_tokens):
    """Even seeds are greedy."""
    return SamplingParams(max_tokens=max_tokens, temperature=seed % 2, seed=seed, ignore_eos=True, logprobs=0)


def error(reference, tokens, logprobs):
    return gap(logprobs, reference.logprobs(tokens, len(logprobs)))


@pytest.mark.parametrize("release", [releases.glm, releases.deepseek])
def test_graphs_change_nothing_and_nothing_compiles_after_start(tmp_path, monkeypatch, release):
    (tmp_path / "config.json").write_text(json.dumps(release(num_hidden_layers=4)))
    options = {"load_format": "dummy", "simulate_tp": 4, "max_num_seqs": 40, "num_gpu_blocks_override": 400}
    options |= DRAFTS | {"max_num_batched_tokens": 2048}
    batches = [[1], [2, 2500], [*range(115, 131), 5001], range(1, 40)]

    def run(eager):
        engine, compiled, replies = InProcess(tmp_path, device="cuda", enforce_eager=eager, **options), [], []
        assert bool(engine.runner.forward.graphs) == bool(engine.runner.drafter.graphs) != eager
        with monkeypatch.context() as patch:
            patch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **info: compiled.append(info["repr"]))
            for lengths in batches * 2:  # the second time, from the prefix cache
                # A draft is drawn with the noise that checks it, so even random weights accept some.
                asked = {"max_tokens": 24, "top_p": 0.9, "ignore_eos": True, "logprobs": 0}
                replies += engine.run([(random_tokens(n, seed=n), SamplingParams(seed=n, **asked)) for n in lengths])
        stats = engine.scheduler.stats
        print(f"accepted by position: {stats.accepted_by_position}, in {stats.draft_checks} checks")
        assert compiled == []
        assert any(reply.cached_tokens for reply in replies)
        assert stats.draft_checks > stats.accepted_by_position[0] > stats.accepted_by_position[2] > 0
        return [(reply.tokens, reply.logprobs) for reply in replies], stats

    assert run(eager=False) == run(eager=True)


def test_a_lone_reply_is_the_same_to_the_bit_with_and_without_drafts(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(releases.glm(num_hidden_layers=5)))
    options = {"load_format": "dummy", "simulate_tp": 4, "max_num_seqs": 1, "num_gpu_blocks_override": 100}
    asked = {"max_tokens": 150, "top_p": 0.95, "seed": 1, "ignore_eos": True, "logprobs": 0}
    cases = (100, 0.0), (100, 1.0), (3000, 2.0)

    def run(**drafts):
        engine = InProcess(tmp_path, device="cuda", max_num_batched_tokens=2048, **options, **drafts)
        replies = [engine.run([(random_tokens(n), SamplingParams(temperature=t, **asked))])[0] for n, t in cases]
        return [(reply.tokens, reply.logprobs) for reply in replies], engine.scheduler.stats

    (drafted, stats), (plain, _) = run(**DRAFTS), run()

    assert all(stats.accepted_by_position)
    assert drafted == plain


def test_checks_prefix_hits_and_preemption_agree_with_float32_and_with_no_drafts(folder, reference):
    # Eager, since a spy sees nothing of a graph.
    options = {"enforce_eager": True, "max_num_batched_tokens": 200, "max_num_seqs": 4, "num_gpu_blocks_override": 7}
    drafting, plain = (InProcess(folder, device="cuda", **options, **drafts) for drafts in (DRAFTS, {}))
    spy, shared = DraftSpy(drafting.runner), random_tokens(130)
    prompts = [shared + random_tokens(length, seed=length) for length in (1, 60, 100, 120)]

    def run(engine):
        replies = engine.run([(prompt, sampling(seed, 170)) for seed, prompt in enumerate(prompts)])
        # The second of these starts from a snapshot of the first's reply, taken while drafts were checked.
        replies += engine.run([(random_tokens(100, seed=4), sampling(4, 40))])
        return replies + engine.run([(replies[-1].tokens, sampling(5, 40))])

    replies, undrafted = run(drafting), run(plain)

    stats = drafting.scheduler.stats
    same = [a.tokens == b.tokens for a, b in zip(replies, undrafted, strict=True)]
    errors = [error(reference, reply.tokens, reply.logprobs) for reply in replies]
    draft_errors = [
        reference.errors(reply.tokens, spy.take(seed)).square().mean().sqrt().item()
        for seed, reply in enumerate(replies)
    ]
    print(f"{sum(same)} of {len(same)} replies are the same without drafts; {stats}")
    print("log-probabilities against float32:", *(f"{each:.4f}" for each in errors))
    print("draft logits against float32:", *(f"{each:.4f}" for each in draft_errors))
    assert stats.preemptions > 0 and replies[-1].cached_tokens == 128
    assert 0.3 < stats.accepted_tokens / stats.draft_tokens < 0.7
    assert all(each < TOLERANCE for each in errors + draft_errors)
    # Batches of other shapes round otherwise, which can change a sample but not so clear a greedy choice.
    assert all(same[::2])


def test_two_nccl_ranks_on_one_card_draft_and_agree_with_float32(folder, reference, monkeypatch):
    monkeypatch.setenv("PRONK_SHARE_GPU", "1")
    limits = {"max_num_batched_tokens": 640, "max_num_seqs": 2, "num_gpu_blocks_override": 16}
    prompts = [random_tokens(700), random_tokens(100, seed=1)]  # the first one's tokens are split among the ranks

    with Engine(EngineConfig(str(folder), device="cuda", tensor_parallel_size=2, **limits, **DRAFTS)) as engine:
        replies = engine.generate(prompts, [sampling(0, 60), sampling(1, 60)])
        stats = engine.stats

    errors = [
        error(reference, prompt + reply.tokens, [entry.logprob for entry in reply.logprobs])
        for prompt, reply in zip(prompts, replies, strict=True)
    ]
    print("two ranks against float32:", *(f"{each:.4f}" for each in errors), stats)
    assert 0.3 < stats.accepted_tokens / stats.draft_tokens < 0.7
    assert all(each < TOLERANCE for each in errors)
