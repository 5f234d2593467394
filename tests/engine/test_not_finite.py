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
MARKS = dict.fromkeys(ON_A_GPU, pytest.mark.gpu) | dict.fromkeys(("glm-drafts-fp8", "deepseek"), pytest.mark.slow)


@pytest.fixture(params=[pytest.param(name, marks=MARKS.get(name, ())) for name in ON_A_CPU | ON_A_GPU])
def engine(request, tmp_path_factory):
    (raw, options), folder = (ON_A_CPU | ON_A_GPU)[request.param], tmp_path_factory.mktemp("model")
    (folder / "config.json").write_text(json.dumps(raw))
    pages, page = (20, 128) if request.param in ON_A_GPU else (12, 16)  # enough for sparse attention to drop tokens
    limits = {"max_num_seqs": 4, "num_gpu_blocks_override": pages, "max_model_len": pages * page}
    engine = InProcess(folder, load_format="dummy", speculative_backoff=False, **limits, **options)
    with torch.inference_mode():
        engine.runner.model.vocabulary.embedding[POISON] = torch.nan
    return engine


def outcomes(engine, *prompts):
    """For each prompt, its error or its reply's log-probabilities."""
    on_cpu = engine.runner.capacity.device.startswith("cpu")
    bias = {POISON: -100} if on_cpu else {REPLY: 100}  # a GPU's rounding could flip a free choice
    sampling = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, logprobs=0, logit_bias=bias)
    return [
        outputs[-1].error or [output.logprobs.logprob for output in outputs]
        for outputs in engine.outputs([(prompt, sampling) for prompt in prompts])
    ]


def test_batch_mates_and_later_users_of_its_prefix_pages_and_slots_are_unharmed(engine):
    page, on_cpu = engine.runner.capacity.page_size, engine.runner.capacity.device.startswith("cpu")
    prefix = random_tokens(2 * page)
    sibling, stranger = prefix + random_tokens(9, seed=1), random_tokens(page + 5, seed=2)
    clean = [pytest.approx(each, abs=1e-4 if on_cpu else 0.1) for each in outcomes(engine, sibling, stranger)]
    failed = "The model's logits for this request were not finite."

    engine.restart()
    assert outcomes(engine, [*prefix, 7, POISON], sibling, stranger) == [failed, *clean]

    engine.restart()
    longest = engine.runner.capacity.max_model_len - 4
    assert outcomes(engine, [POISON] * longest) == [failed]  # which leaves NaN in every page
    assert outcomes(engine, *[[POISON, first] * page for first in range(4)]) == [failed] * 4  # and in every slot
    assert outcomes(engine, sibling, stranger) == clean
    assert outcomes(engine, sibling, stranger) == clean  # now from the prefix cache
    stats = engine.scheduler.stats
    assert stats.prefix_hits >= 3 * page and (stats.running, stats.waiting, stats.pages_in_use) == (0, 0, 0)
