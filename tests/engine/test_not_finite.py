"""A token whose embedding is NaN spoils the requests that have it, and no other."""

import json

import pytest
import torch

from pronk_engine import SamplingParams
from pronk_engine.parallel.share import SPLIT_TOKENS
from tests import releases
from tests.engine.checkpoints import random_tokens, tiny_deepseek, tiny_glm, tiny_minimax
from tests.engine.in_process import InProcess
from tests.engine.test_engine import TINY_LLAMA

POISON, REPLY = 510, 5
FAILED = "The model's logits for this request were not finite."
DRAFTS = {"num_speculative_tokens": 2}
# A simulated rank keeps only a part of a larger batch's tokens, and so could lose the NaN.
RANK = {"device": "cuda", "simulate_tp": 4, "max_num_batched_tokens": SPLIT_TOKENS // 2}
ON_A_CPU = {
    "llama": (TINY_LLAMA | {"num_hidden_layers": 2}, {}),
    "glm": (tiny_glm(), {}),
    "glm-drafts-fp8": (tiny_glm(layers=4), DRAFTS | {"kv_cache_dtype": "fp8"}),
    "minimax": (tiny_minimax(), {}),
    "deepseek": (tiny_deepseek(), {}),
}
# Batches of other shapes round otherwise. In bf16, with every expert chosen, that changes little.
ON_A_GPU = {
    "granite-cuda": (releases.GRANITE | {"num_hidden_layers": 2, "tie_word_embeddings": False}, {"device": "cuda"}),
    "glm-cuda": (releases.glm(fp8=False, num_hidden_layers=5, n_routed_experts=8), RANK),
    "glm-drafts-cuda": (releases.glm(fp8=False, num_hidden_layers=4, n_routed_experts=8), RANK | DRAFTS),
    "minimax-cuda": (releases.minimax(fp8=False, num_hidden_layers=3, num_local_experts=4), RANK),
    "deepseek-cuda": (releases.deepseek(experts=None, num_hidden_layers=4, n_routed_experts=6), RANK),
}
QUANTISED = {
    "glm-fp8-cuda": (releases.glm(num_hidden_layers=5, n_routed_experts=32), RANK),
    "minimax-mxfp8-cuda": (releases.minimax(num_hidden_layers=3, num_local_experts=16), RANK),
    "deepseek-fp4-cuda": (releases.deepseek(num_hidden_layers=4, n_routed_experts=16), RANK),
}
MARKS = dict.fromkeys(ON_A_GPU, pytest.mark.gpu) | dict.fromkeys(("glm-drafts-fp8", "deepseek"), pytest.mark.slow)


@pytest.fixture(params=[pytest.param(name, marks=MARKS.get(name, ())) for name in ON_A_CPU | ON_A_GPU])
def engine(request, tmp_path_factory):
    (raw, options), folder = (ON_A_CPU | ON_A_GPU | QUANTISED)[request.param], tmp_path_factory.mktemp("model")
    (folder / "config.json").write_text(json.dumps(raw))
    pages, page = (12, 16) if request.param in ON_A_CPU else (20, 128)  # enough for sparse attention to drop tokens
    limits = {"max_num_seqs": 4, "num_gpu_blocks_override": pages, "max_model_len": pages * page}
    engine = InProcess(folder, load_format="dummy", speculative_backoff=False, **limits, **options)
    with torch.inference_mode():
        engine.runner.model.vocabulary.embedding[POISON] = torch.nan
    return engine


def outcomes(engine, *prompts, max_tokens=4):
    """For each prompt, its error or its reply's log-probabilities."""
    on_cpu = engine.runner.capacity.device.startswith("cpu")
    bias = {POISON: -100} if on_cpu else {REPLY: 100}  # a GPU's rounding could flip a free choice
    sampling = SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True, logprobs=0, logit_bias=bias)
    return [
        outputs[-1].error or [output.logprobs.logprob for output in outputs]
        for outputs in engine.outputs([(prompt, sampling) for prompt in prompts])
    ]


def test_batch_mates_and_later_users_of_its_prefix_pages_and_slots_are_unharmed(engine):
    page, on_cpu = engine.runner.capacity.page_size, engine.runner.capacity.device.startswith("cpu")
    prefix = random_tokens(2 * page)
    sibling, stranger = prefix + random_tokens(9, seed=1), random_tokens(page + 5, seed=2)
    clean = [pytest.approx(each, abs=1e-4 if on_cpu else 0.1) for each in outcomes(engine, sibling, stranger)]

    engine.restart()
    assert outcomes(engine, [*prefix, 7, POISON], sibling, stranger) == [FAILED, *clean]

    engine.restart()
    longest = engine.runner.capacity.max_model_len - 4
    assert outcomes(engine, [POISON] * longest) == [FAILED]  # which leaves NaN in every page
    assert outcomes(engine, *[[POISON, first] * page for first in range(4)]) == [FAILED] * 4  # and in every slot
    assert outcomes(engine, sibling, stranger) == clean
    assert outcomes(engine, sibling, stranger) == clean  # now from the prefix cache
    stats = engine.scheduler.stats
    assert stats.prefix_hits >= 3 * page and (stats.running, stats.waiting, stats.pages_in_use) == (0, 0, 0)


@pytest.mark.parametrize(
    "engine", ["glm", *(pytest.param(name, marks=pytest.mark.gpu) for name in QUANTISED)], indirect=True
)
def test_batch_mates_get_what_they_would_beside_a_healthy_request(engine):
    """Both steps are launched before the NaN is seen. So the two runs have the same shapes, and round alike."""
    own, *mates = (random_tokens(length, seed=length) for length in (20, 15, 25))
    _, *clean = outcomes(engine, [7, *own], *mates, max_tokens=2)

    engine.restart()

    spoiled = outcomes(engine, [POISON, *own], *mates, max_tokens=2)
    assert spoiled == [FAILED, *(pytest.approx(each, abs=1e-5) for each in clean)]
