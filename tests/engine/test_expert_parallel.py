"""Ranks that each hold some experts whole."""

import pytest
import torch

from pronk_engine import StartupError
from pronk_engine.parallel.experts import Placement
from pronk_engine.parallel.group import Group
from tests import releases
from tests.engine.checkpoints import (
    load_reference,
    random_tokens,
    reference_logprobs,
    tiny_glm,
    tiny_minimax,
    write_checkpoint,
    write_fp8_twin,
)
from tests.engine.in_process import InProcess, make_runner

LONG = {"max_position_embeddings": 1024}
GRANITE = {"vocab_size": 511, "hidden_size": 96, "intermediate_size": 50, "num_hidden_layers": 2}
CONFIGS = {
    "glm": tiny_glm(heads=8, linear_heads=8, layers=4, **LONG),
    "minimax-mxfp8": tiny_minimax(layers=2, width=96, **LONG),  # a slice of this width would cut through its scales
    "granite": releases.GRANITE | GRANITE | {"num_attention_heads": 4, "num_key_value_heads": 2},
}


@pytest.mark.parametrize(
    ("name", "ranks"),
    [("glm", 2), pytest.param("glm", 8, marks=pytest.mark.slow), ("minimax-mxfp8", 4), ("granite", 4)],
)
def test_whole_models_match_transformers_and_one_rank(name, ranks, tmp_path):
    folder = plain = write_checkpoint(tmp_path / "plain", CONFIGS[name])
    if name.endswith("fp8"):
        folder = write_fp8_twin(plain, tmp_path / "fp8")
    limits = {"max_num_batched_tokens": 531, "num_gpu_blocks_override": 100, "max_model_len": 1024}
    prompts = [random_tokens(540, seed=7), random_tokens(20, seed=1)]  # with no two experts tied to within rounding

    def run(engine):
        # A split chunk, then small ones, and decodes with fewer tokens than ranks. Unscored, most tokens skip a layer.
        scored = engine.generate(prompts, 3, prompt_logprobs=0, temperature=0)
        return scored + engine.generate([random_tokens(70, seed=2)], 3, temperature=0)

    replies, reference = run(InProcess(folder, ranks, enable_expert_parallel=True, **limits)), load_reference(plain)

    for reply, alone in zip(replies, run(InProcess(folder, **limits)), strict=True):
        want = reference_logprobs(reference, reply.tokens)[-len(reply.logprobs) :]
        assert reply.logprobs == pytest.approx(want.tolist(), abs=1e-3)
        assert reply.logprobs == pytest.approx(alone.logprobs, abs=1e-3)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("skewed", [False, True])
@pytest.mark.parametrize(("ranks", "tokens"), [(2, 50), (4, 3), (8, 50)])
def test_each_choice_falls_to_exactly_one_rank(ranks, tokens, skewed, shared):
    chosen = torch.rand(tokens, 2 if skewed else 16).topk(2).indices.int()
    if shared:
        chosen = torch.nn.functional.pad(chosen, (0, 1), value=16)
    chosen[1::7] = -1
    takers = torch.zeros_like(chosen)

    for rank in range(ranks):
        placement = Placement(Group(rank, ranks), 16, shared, torch.device("cpu"))
        places = placement.own(chosen)
        takers += (taken := places >= 0)
        assert (places.dtype, places.is_contiguous()) == (torch.int32, True)
        assert torch.tensor(placement.held)[places[taken]].tolist() == chosen[taken].tolist()

    assert torch.equal(takers, (chosen >= 0).int())


def test_experts_that_do_not_divide_are_refused(tmp_path):
    folder = write_checkpoint(tmp_path, tiny_glm(layers=4, n_routed_experts=6))

    with pytest.raises(StartupError, match="6 routed experts do not divide among 4 ranks"):
        make_runner(folder, tensor_parallel_size=4, enable_expert_parallel=True)
