import json

import pytest
import torch
import triton

from pronk_engine import Engine, EngineConfig, SamplingParams
from tests import releases
from tests.engine.checkpoints import random_tokens, tiny_deepseek, tiny_glm, write_checkpoint, write_fp8_twin
from tests.engine.in_process import InProcess

pytestmark = pytest.mark.gpu

DUMMIES = {
    "glm": (releases.glm(num_hidden_layers=4), 4, "auto"),
    "glm-tp8-fp8-cache": (releases.glm(num_hidden_layers=4), 8, "fp8"),
    "glm-ep4": (releases.glm(num_hidden_layers=4), 4, "auto"),
    "minimax": (releases.minimax(num_hidden_layers=3), 4, "auto"),
    "minimax-tp8-fp8-cache": (releases.minimax(num_hidden_layers=3), 8, "fp8"),
    "deepseek-flash": (releases.deepseek(num_hidden_layers=4), 4, "auto"),
    "deepseek-pro-fp8-cache": (releases.deepseek("pro", num_hidden_layers=3, num_hash_layers=1), 8, "fp8"),
    "deepseek-pro-ep16": (releases.deepseek("pro", num_hidden_layers=3, num_hash_layers=1), 16, "auto"),
    "granite": (releases.GRANITE | {"num_hidden_layers": 2}, 1, "auto"),
}
# Every token takes every expert and pool, so that no rounding error can flip a choice.
SMALL_GLM = tiny_glm(
    hidden=512,
    heads=8,
    linear_dim=128,
    width=256,
    dim=256,
    num_experts_per_tok=8,
    index_topk=2048,
    max_position_embeddings=2048,
)
SMALL_DEEPSEEK = tiny_deepseek(
    hidden=512,
    heads=16,
    dim=512,
    rotary=64,
    width=256,
    num_experts_per_tok=8,
    index_head_dim=128,
    index_topk=512,
    max_position_embeddings=2048,
)


def gap(a, b):
    """The root mean square difference of log-probabilities: about 0.02 from bf16, and 0.2 or more from a fault."""
    return (torch.tensor(a) - torch.tensor(b)).square().mean().sqrt().item()


@pytest.mark.parametrize("name", DUMMIES)
def test_graphs_change_nothing_and_nothing_compiles_after_start(name, tmp_path, monkeypatch):
    raw, ranks, cache = DUMMIES[name]
    (tmp_path / "config.json").write_text(json.dumps(raw))
    options = {"load_format": "dummy", "simulate_tp": ranks, "max_num_seqs": 40, "num_gpu_blocks_override": 2000}
    options["enable_expert_parallel"] = "-ep" in name
    batches = [[1], [2, 17], [300, 2, 65, 1000], [2500], [5001, 3], [20_000], range(1, 40), range(200, 650, 10)]
    batches += [[2701, 70, 3003, 1, 2500, 2999]]  # masked, with gathered tokens between

    def run(eager):
        engine, compiled = InProcess(tmp_path, device="cuda", kv_cache_dtype=cache, enforce_eager=eager, **options), []
        assert bool(engine.runner.forward.graphs) != eager
        with monkeypatch.context() as patch:
            patch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **info: compiled.append(info["repr"]))
            replies = [
                reply
                for lengths in batches * 2  # the second time, from the prefix cache
                for reply in engine.generate([random_tokens(n, seed=n) for n in lengths], 12, top_p=0.9)
            ]
        assert compiled == []
        assert any(reply.cached_tokens for reply in replies)
        return [(reply.tokens, reply.logprobs) for reply in replies]

    assert run(eager=False) == run(eager=True)


@pytest.mark.parametrize("raw", [SMALL_GLM, SMALL_DEEPSEEK], ids=["glm", "deepseek"])
def test_batches_prefix_hits_and_preemption_agree_with_the_cpu(tmp_path, raw):
    folder = write_checkpoint(tmp_path, raw)
    gpu = InProcess(folder, device="cuda", max_num_batched_tokens=200, max_num_seqs=4, num_gpu_blocks_override=8)
    shared = random_tokens(130)
    prompts = [shared + random_tokens(length, seed=length) for length in (1, 60, 120)]

    replies = gpu.generate(prompts, 300) + gpu.generate(prompts[:1], 40)

    assert gpu.scheduler.stats.preemptions > 0
    assert replies[-1].cached_tokens == 128
    for reply in replies:
        [exact] = InProcess(folder).generate([reply.tokens], 1, prompt_logprobs=0)
        error = gap(reply.logprobs, exact.logprobs[-1 - len(reply.logprobs) : -1])
        print(f"GPU against CPU: {error:.4f}")
        assert error < 0.06


def test_a_prefix_hit_equals_a_cold_run_where_selection_drops_tokens(tmp_path):
    plain = write_checkpoint(tmp_path / "plain", tiny_glm(hidden=512, heads=8, linear_dim=128, width=256, dim=128))
    # A page a step, so that both runs compute the last page in batches of one shape, and round alike.
    limits = {"max_num_batched_tokens": 128, "max_num_seqs": 2, "num_gpu_blocks_override": 16}
    gpu = InProcess(write_fp8_twin(plain, tmp_path / "fp8"), device="cuda", **limits)

    [cold] = gpu.generate([random_tokens(301)], 50)
    gpu.generate([random_tokens(203, seed=seed) for seed in (1, 2)], 5)  # leaves other state in both slots
    [hit] = gpu.generate([random_tokens(301)], 50)

    assert (cold.cached_tokens, hit.cached_tokens) == (0, 256)
    assert (hit.tokens, hit.logprobs) == (cold.tokens, cold.logprobs)


def test_the_turn_after_a_prompt_of_whole_pages_starts_from_its_end(tmp_path):
    folder = write_checkpoint(tmp_path, SMALL_GLM)
    gpu = InProcess(folder, device="cuda", max_num_batched_tokens=200, max_num_seqs=4, num_gpu_blocks_override=8)

    [first] = gpu.generate([random_tokens(256)], 5)
    [second] = gpu.generate([first.tokens], 40)

    [exact] = InProcess(folder).generate([second.tokens], 1, prompt_logprobs=0)
    assert second.cached_tokens == 256
    assert gap(second.logprobs, exact.logprobs[-41:-1]) < 0.06


@pytest.mark.parametrize(("fp8", "expert_parallel"), [(False, False), (True, False), (True, True)])
def test_two_nccl_ranks_on_one_card_agree_with_one_rank(fp8, expert_parallel, tmp_path, monkeypatch):
    monkeypatch.setenv("PRONK_SHARE_GPU", "1")
    plain = write_checkpoint(tmp_path / "plain", SMALL_GLM)
    folder = write_fp8_twin(plain, tmp_path / "fp8") if fp8 else plain
    # The prompt's first chunk is masked, with heads split. The rest is gathered, with tokens split.
    limits = {"max_num_batched_tokens": 1024, "max_num_seqs": 1, "num_gpu_blocks_override": 16}
    limits |= {"kv_cache_dtype": "fp8" if fp8 else "auto", "enable_expert_parallel": expert_parallel}

    def run(ranks, prompt):
        with Engine(EngineConfig(str(folder), device="cuda", tensor_parallel_size=ranks, **limits)) as engine:
            sampling = SamplingParams(max_tokens=100, ignore_eos=True, logprobs=0, prompt_logprobs=0, seed=0)
            [reply] = engine.generate([prompt], sampling)
        return prompt + reply.tokens, [entry.logprob for entry in reply.prompt_logprobs + reply.logprobs]

    tokens, two = run(2, random_tokens(1500))
    _, one = run(1, tokens)
    [exact] = InProcess(plain).generate([tokens], 1, prompt_logprobs=0)

    for part in slice(1024), slice(1024, 1499), slice(1499, 1599):  # the two chunks, then the reply
        apart, two_error, one_error = (
            gap(a[part], b[part]) for a, b in ((two, one), (two, exact.logprobs), (one, exact.logprobs))
        )
        print(f"two ranks against one: {apart:.4f}; against float32 {two_error:.4f} and {one_error:.4f}")
        assert apart < (1.5 * one_error if fp8 else 0.06)
        assert two_error < 1.5 * one_error
