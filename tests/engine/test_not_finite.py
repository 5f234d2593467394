"""A token whose embedding is NaN spoils the requests that have it, and no other."""

import json

import pytest
import torch

from pronk_engine import SamplingParams
from tests import releases
from tests.engine.checkpoints import random_tokens, tiny_deepseek, tiny_glm, tiny_minimax
from tests.engine.in_process import InProcess
from tests.engine.test_engine import TINY_LLAMA

POISON, PAGES = 510, 12
DRAFTS, RANK = {"num_speculative_tokens": 2}, {"device": "cuda", "simulate_tp": 4}
ON_A_CPU = {
    "llama": (TINY_LLAMA | {"num_hidden_layers": 2}, {}),
    "glm": (tiny_glm(), {}),
    "glm-drafts-fp8": (tiny_glm(layers=4), DRAFTS | {"kv_cache_dtype": "fp8"}),
    "minimax": (tiny_minimax(), {}),
    "deepseek": (tiny_deepseek(), {}),
}
ON_A_GPU = {
    "granite-cuda": (releases.GRANITE | {"num_hidden_layers": 2, "tie_word_embeddings": False}, {"device": "cuda"}),
    "glm-cuda": (releases.glm(num_hidden_layers=5), RANK),
    "glm-drafts-cuda": (releases.glm(num_hidden_layers=4), RANK | DRAFTS),
    "minimax-cuda": (releases.minimax(num_hidden_layers=3), RANK),
    "deepseek-cuda": (releases.deepseek(num_hidden_layers=4), RANK),
}
MARKS = dict.fromkeys(ON_A_GPU, pytest.mark.gpu) | dict.fromkeys(("glm-drafts-fp8", "deepseek"), pytest.mark.slow)
SAMPLING = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, logprobs=0, logit_bias={POISON: -100})


@pytest.fixture(params=[pytest.param(name, marks=MARKS.get(name, ())) for name in ON_A_CPU | ON_A_GPU])
def engine(request, tmp_path_factory):
    (raw, options), folder = (ON_A_CPU | ON_A_GPU)[request.param], tmp_path_factory.mktemp("model")
    (folder / "config.json").write_text(json.dumps(raw))
    context = PAGES * (128 if request.param in ON_A_GPU else 16)
    limits = {"max_num_seqs": 4, "num_gpu_blocks_override": PAGES, "max_model_len": context}
    engine = InProcess(folder, load_format="dummy", speculative_backoff=False, **limits, **options)
    with torch.inference_mode():
        engine.runner.model.vocabulary.embedding[POISON] = torch.nan
    return engine


def outcomes(engine, *prompts):
    """For each prompt, its error or its reply's log-probabilities."""
    return [
        outputs[-1].error or [output.logprobs.logprob for output in outputs]
        for outputs in engine.outputs([(prompt, SAMPLING) for prompt in prompts])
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
    assert outcomes(engine, [POISON] * (PAGES * page - 4)) == [failed]  # which leaves NaN in every page
    assert outcomes(engine, *[[POISON, first] * page for first in range(4)]) == [failed] * 4  # and in every slot
    assert outcomes(engine, sibling, stranger) == clean
    assert outcomes(engine, sibling, stranger) == clean  # now from the prefix cache
    stats = engine.scheduler.stats
    assert stats.prefix_hits >= 3 * page and (stats.running, stats.waiting, stats.pages_in_use) == (0, 0, 0)
