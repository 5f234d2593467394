"""In bf16 and FP8, our error against float32 is at most 1.5 times that of transformers in the same precision.

Rounding flips near-ties among experts, pools and blocks, and a flip dwarfs every other error. So all three runs take
the float32 run's choices, and our own choices are checked apart.
"""

import re
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from pronk_engine import SamplingParams
from pronk_engine.layers import compressed, mlp
from pronk_engine.models import glm, minimax
from pronk_engine.runner.runner import Runner
from pronk_engine.step import Admission, Chunk, Step
from pronk_kernels.attention.blocks import select_blocks
from pronk_kernels.attention.indexer import select_pools
from pronk_kernels.gemm.fp8 import dequantize, quantize
from pronk_kernels.moe.routing import route
from tests import releases
from tests.engine.checkpoints import (
    GLM_FP8,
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
from tests.engine.in_process import make_runner
from tests.kernels.cases import real

DECODED = 200
WIDE_GLM = releases.glm(
    fp8=False, num_hidden_layers=5, n_routed_experts=32, vocab_size=16384, pad_token_id=0, eos_token_id=[1]
)
WIDE_MINIMAX = releases.minimax(
    fp8=False, num_hidden_layers=2, num_local_experts=8, vocab_size=16384, bos_token_id=0, eos_token_id=1
)
WIDE_DEEPSEEK = releases.deepseek(
    experts=None,
    num_hidden_layers=3,
    compress_ratios=[0, 4, 128],
    num_hash_layers=1,
    n_routed_experts=16,
    vocab_size=16384,
)
DEEPSEEK_FP8_INPUTS = r"q_[ab]_proj|self_attn\.kv_proj|o_b_proj|experts\."  # by transformers' names


class Choices(TorchFunctionMode):
    """Records transformers' top-k choices, or replays them. Quantises the inputs of the `fp8` weights' products."""

    def __init__(self, replay=None, fp8=()):
        super().__init__()
        self.made, self.replay = [], replay and iter(replay)
        self.fp8 = {weight.untyped_storage().data_ptr() for weight in fp8}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is F.linear and args[1].untyped_storage().data_ptr() in self.fp8:
            rounded = dequantize(quantize.reference(args[0].flatten(0, -2)), block_rows=1)
            args = (rounded.view_as(args[0]).bfloat16(), *args[1:])
        result = function(*args, **kwargs or {})
        if function in (torch.topk, torch.Tensor.topk):
            indices = next(self.replay) if self.replay else result.indices
            self.made.append(indices)
            return torch.return_types.topk((args[0].gather(-1, indices), indices))
        return result


class Forced:
    """Stands in for our routing and selection, for one sequence on pages 1, 2, 3..."""

    def __init__(self, choices, config):
        top_k, budget = getattr(config, "num_experts_per_tok", 0), getattr(config, "index_topk", 0)
        budget //= getattr(config, "index_kpool", 1)
        self.experts = [c for c in choices if c.ndim == 2 and c.shape[1] == top_k]
        self.pools = [c[0] for c in choices if c.ndim == 3 and c.shape[2] == budget]
        self.blocks = [c[0].transpose(0, 1) for c in choices if c.ndim == 4]
        self.agreement, self.block_agreement = [], []

    def begin(self, start, count):
        self.start, self.count = start, count
        self.layers = [(c[start : start + count] for c in kind) for kind in (self.experts, self.pools, self.blocks)]

    def route(self, logits, router, live, ids):
        if router.table is not None:
            return route(logits, router, live, ids)
        chosen = next(self.layers[0])
        self.agreement.append(shared(route(logits, router, live).experts, chosen))
        logits, router = logits.unflatten(2, (router.terms, -1)).sum((1, 2)), router._replace(terms=1)
        masked = torch.full_like(logits, -torch.inf).scatter(1, chosen, logits.gather(1, chosen))
        return route(masked[:, None], router._replace(bias=None if router.bias is None else router.bias * 0), live)

    def select_pools(self, q, weights, cache, budget, layout, first):
        ours = select_pools(q, weights, cache, budget, layout, first)
        chosen = next(self.layers[1]).sort().values + cache.shape[1]
        dropping = (layout.positions[: self.count] + 1) // 4 > budget
        if dropping.any():
            self.agreement.append(shared(ours[: self.count][dropping], chosen[dropping]))
            ours[: self.count, :budget][dropping] = chosen[dropping].int()
        return ours

    def select_blocks(self, q, keys, layout, block, top):
        ours = select_blocks(q, keys, layout, block, top)
        chosen = next(self.layers[2]).sort().values
        dropping = layout.positions[: self.count] // block >= top
        if dropping.any():
            self.block_agreement.append(shared(*(x[: self.count][dropping].flatten(0, 1) for x in (ours, chosen))))
            ours[: self.count][dropping] = chosen[dropping].int()
        return ours


def shared(ours, theirs):
    """For each row, the part of their choices that are ours too."""
    return (ours[: len(theirs), :, None] == theirs[:, None]).any(1).float().mean(1)


def round_rows_to_fp8(module, inputs, rows):
    scales = rows.float().abs().amax(-1, keepdim=True) / 448
    return ((rows / scales).to(torch.float8_e4m3fn).float() * scales).to(rows.dtype)


def our_logprobs(runner, tokens, forced):
    """Two ragged chunks, and then one token at a time. On a GPU, GLM masks the first and gathers the rest."""
    prefilled = len(tokens) - 1 - DECODED
    admissions = [Admission(1, SamplingParams(seed=0, prompt_logprobs=0), len(tokens), [], 0)]
    pages = list(range(1, 2 + (len(tokens) - 1) // runner.capacity.page_size))
    start, scores = 0, []
    for count in [prefilled - prefilled // 7, prefilled // 7] + [1] * DECODED:
        forced.begin(start, count)
        known, following = tokens[start : start + count], tokens[start + 1 : start + count + 1]
        result = runner.launch(Step(admissions, [Chunk(1, start, count, known, pages, False, following)]))()
        scores += [entry.logprob for entry in result.scores[0]]
        admissions, pages, start = [], [], start + count
    return torch.tensor(scores)


@pytest.mark.parametrize(
    ("raw", "fp8", "device", "length"),
    [
        pytest.param(tiny_glm(), False, "cpu", 400, id="tiny-glm"),
        real(WIDE_GLM, False, "cuda", 3000),
        real(WIDE_GLM, True, "cuda", 3000),
        pytest.param(tiny_minimax(block=16, top=8, layers=2), True, "cpu", 400, id="tiny-minimax-mxfp8"),
        pytest.param(WIDE_MINIMAX, False, "cuda", 4200, id="minimax-bf16", marks=pytest.mark.gpu),
        pytest.param(WIDE_MINIMAX, True, "cuda", 4200, id="minimax-mxfp8", marks=pytest.mark.gpu),
        pytest.param(tiny_deepseek(ratios=(4, 128)), False, "cpu", 300, id="tiny-deepseek"),
        pytest.param(WIDE_DEEPSEEK, False, "cuda", 3000, id="deepseek-bf16", marks=pytest.mark.gpu),
        pytest.param(WIDE_DEEPSEEK, "fp4", "cuda", 3000, id="deepseek-fp4", marks=pytest.mark.gpu),
        pytest.param(WIDE_DEEPSEEK, "fp8", "cuda", 3000, id="deepseek-fp8", marks=pytest.mark.gpu),
        real(releases.SMOLLM2, False, "cuda", 1500),
        real(releases.GRANITE, False, "cuda", 1500),
    ],
)
def test_error_against_float32(raw, fp8, device, length, tmp_path, monkeypatch):
    folder = plain = write_checkpoint(tmp_path / "plain", raw, device)
    entries = raw["model_type"] == "deepseek_v4"
    if fp8:
        twin = tmp_path / "twin"
        folder = write_deepseek_twin(plain, twin, fp8, device) if entries else write_fp8_twin(plain, twin, device)
    tokens = random_tokens(length)
    model = load_reference(plain, torch.float32, device)
    with Choices() as choices:
        exact = reference_logprobs(model, tokens)
    model = load_reference(plain, torch.bfloat16, device)
    blocks = raw["model_type"] == "minimax_m3_vl"
    fp8_inputs = fp8 and not blocks  # MXFP8 weights take bf16 activations
    names = DEEPSEEK_FP8_INPUTS if entries else GLM_FP8
    quantised = [weight for name, weight in model.named_parameters() if fp8_inputs and re.search(names, name)]
    latents = [module for name, module in model.named_modules() if name.endswith("kv_a_layernorm")]
    limits = {"max_num_seqs": 1, "max_model_len": length, "num_gpu_blocks_override": 64}
    monkeypatch.setattr(Runner, "_compile", lambda self, progress: 0)  # of all its buckets, three are used

    for cache in ("auto", "fp8") if latents or blocks or entries else ("auto",):
        for module in latents if cache == "fp8" else ():
            module.register_forward_hook(round_rows_to_fp8)
        if entries and cache == "fp8":
            pack_entries(model)
        rounding = Fp8Blocks() if blocks and cache == "fp8" else None
        with Choices(choices.made, quantised), rounding or nullcontext():
            theirs = reference_logprobs(model, tokens)
        assert rounding is None or rounding.layers > 0
        forced = Forced(choices.made, model.config.get_text_config())
        runner = make_runner(
            folder, device=device, dtype="bfloat16", kv_cache_dtype=cache, enforce_eager=True, **limits
        )
        with monkeypatch.context() as patch:
            patch.setattr(mlp, "route", forced.route)
            patch.setattr(glm, "select_pools", forced.select_pools)
            patch.setattr(compressed, "select_pools", forced.select_pools)
            patch.setattr(minimax, "select_blocks", forced.select_blocks)
            ours = our_logprobs(runner, tokens, forced)
        del runner

        case = f"{raw['model_type']} {fp8=} {cache=}"
        for name, part in ("prefill", slice(-DECODED)), ("decode", slice(-DECODED, None)):
            our_error, their_error = ((x - exact)[part].square().mean().sqrt().item() for x in (ours, theirs))
            print(f"{case} {name}: ours {our_error:.4f}, transformers {their_error:.4f}")
            assert our_error <= 1.5 * their_error
        if forced.experts:
            agreement = torch.cat(forced.agreement).mean().item()
            print(f"{case}: {agreement:.1%} of our own choices are float32's")
            assert agreement > 0.9
        if blocks:  # only tokens that drop some count, and a blind choice would agree on about 0.7
            agreement = torch.cat(forced.block_agreement).mean().item()
            print(f"{case}: {agreement:.1%} of our own blocks are float32's")
            assert agreement > 0.9
