"""Ranks are processes that share the card, and reach each other through torch's symmetric memory and NCCL."""

import logging
import os
import re
import time
import traceback
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing

from pronk_engine import Engine, EngineConfig, SamplingParams
from pronk_engine.parallel import symmetric
from pronk_engine.parallel.join import join_group
from pronk_engine.parallel.trial import Trial, judge
from pronk_engine.runner.device import claim_device
from pronk_kernels.activation import Swiglu
from pronk_kernels.collectives.reduce import Exchange
from pronk_kernels.gemm.fp8 import Matrix
from pronk_kernels.mhc import Boundary, hyper_connect
from pronk_kernels.moe.experts import experts
from pronk_kernels.moe.mega import Mailbox, mega_experts
from pronk_kernels.moe.routing import Routes
from pronk_kernels.norm import add_rms_norm
from tests.engine.checkpoints import random_tokens, tiny_minimax, write_checkpoint, write_fp8_twin
from tests.engine.in_process import InProcess
from tests.engine.test_gpu_runner import SMALL_GLM, gap
from tests.kernels.cases import fp8_weight, randn

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def one_card(monkeypatch):
    monkeypatch.setenv("PRONK_SHARE_GPU", "1")


def on_ranks(check, ranks, folder):
    torch.multiprocessing.spawn(rank_main, (check, ranks, str(folder / "rendezvous")), ranks)


def rank_main(rank, check, ranks, rendezvous):
    config = EngineConfig("", device="cuda", tensor_parallel_size=ranks)
    group = join_group(config, rank, rendezvous, claim_device(config, rank).place)
    patience = torch.tensor([60 * 10**9], device="cuda")
    try:
        check(group, partial(symmetric.connect, group, patience))
        assert group.minimum(bool(patience))
    except Exception:
        traceback.print_exc()
        os._exit(1)  # NCCL's own exit waits for graphs that are still alive
    time.sleep(1)  # another rank may still be reading this one's sockets
    os._exit(0)


def captured(run):
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        outputs = run()
    return graph, outputs


def worst_row(got, want):
    """Stays on the device, so that a rank can run ahead of the others."""
    errors = (got.float() - want.float()).norm(dim=1) / want.float().norm(dim=1).clamp(min=1e-20)
    return torch.cat([errors.nan_to_num(torch.inf), errors.new_zeros(1)]).max()


def check_mega(group, connect):
    rank, ranks, routed, top_k, form = group.rank, group.size, 24, 3, Swiglu(1.0)
    torch.manual_seed(0)
    weights = fp8_weight(routed + 1, 512, 768), fp8_weight(routed + 1, 768, 256)
    own = [*group.share(routed, "experts"), routed]
    held = [Matrix(values.view(torch.uint8)[own].view(values.dtype), scales[own]) for values, scales in weights]
    mailbox, graphs = Mailbox.open(connect, ranks, len(own), 700, top_k + 1, 768), []
    torch.manual_seed(1 + rank)
    for turn, rows in enumerate((0.5, 8, 20, 45, 700 * top_k * ranks / routed)):  # an expert's, for each tiling
        most = max(1, int(rows * routed / top_k / ranks))
        tokens = (most, 0, most // 2 + 1)[(rank + turn) % 3]
        x, shape = randn(tokens, 768), (tokens, top_k + 1)
        routes = Routes(x.new_full(shape, -1, dtype=torch.int32), x.new_zeros(shape, dtype=torch.float32))
        graphs.append((x, routes, *captured(partial(mega_experts, x, routes, *held, form, mailbox, most, True))))
    errors = []
    for replay in range(200):
        x, routes, graph, got = graphs[replay % len(graphs)]
        # All ranks favour the same experts: from none, to a neighbouring three that take every token.
        distance = (torch.arange(routed, device="cuda") - replay * 7) % routed
        merit = torch.rand(len(x), routed, device="cuda") - distance * (0, 0.05, 0.3, 2)[replay % 4]
        routes.experts[:, :top_k], routes.experts[:, top_k] = merit.topk(top_k).indices, routed
        routes.experts.masked_fill_(torch.rand(len(x), 1, device="cuda") < (0, 0.2, 1)[(replay + rank) % 9 // 4], -1)
        x.normal_(), routes.weights.uniform_(0.5, 1), got.fill_(torch.nan)
        graph.replay()
        errors.append(worst_row(got, experts(x, routes, *weights, form)))
    print(f"MegaMoE on rank {rank} of {ranks}, worst row: {torch.stack(errors).max():.4f}", flush=True)
    assert torch.stack(errors).max() < 0.02  # a lost pair would cost its row 0.3 or more


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_mega_moe_equals_the_one_rank_layer_under_changing_skew(ranks, tmp_path):
    on_ranks(check_mega, ranks, tmp_path)


def check_all_reduce(group, connect):
    torch.manual_seed(0)
    small = partial(randn, dtype=torch.float32, std=0.1)
    boundary = Boundary(randn(24, 16384, std=0.01), small(24), small(3), randn(4096), 1e-5, 1e-6, 20)
    gain, all_streams, all_mixes = randn(6144), randn(64, 4, 4096), small(64, 5, 4).abs() + 0.2
    all_residuals = randn(64, 6144)

    def mhc(y, exchange):
        streams, mix = all_streams[: len(y)].clone(), all_mixes[: len(y)].clone()
        return torch.cat([hyper_connect(streams, y, mix, boundary, exchange).plain, streams.flatten(1)], 1)

    def norm(y, exchange):
        residual = all_residuals[: len(y)].clone()
        return torch.cat([add_rms_norm(y, residual, gain, 1e-5, 0.5, exchange), residual], 1)

    def both(close, y, exchange):
        close(-y, exchange), close(2 * y, exchange)  # back to back, as in a model
        return close(y, exchange), close(group.all_reduce(y.clone()), None)

    graphs = []
    for close, width in (mhc, 4096), (norm, 6144):
        exchange = Exchange.open(connect, group.size, width)
        for y in (randn(tokens, width) for tokens in (1, 64, 19)):
            graphs.append((y, exchange, *captured(partial(both, close, y, exchange))))
    torch.manual_seed(1 + group.rank)
    for replay in range(24):
        y, _, graph, (got, want) = graphs[replay % len(graphs)]
        # NCCL rounds after each term. Small whole numbers add up exactly in any order.
        exact = replay // len(graphs) % 2
        y.random_(-16, 16) if exact else y.normal_()
        graph.replay()
        assert worst_row(got, want) < (1e-3 if exact else 8e-3)
        dist.broadcast(first := got.clone(), 0)
        assert torch.equal(got, first)  # or the ranks would drift apart


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_the_fused_all_reduce_equals_nccl_and_the_plain_boundary(ranks, tmp_path):
    on_ranks(check_all_reduce, ranks, tmp_path)


def check_timing(group, connect):
    """The delays outlast the ranks' turns on the card."""

    def draw(size):
        y = randn(size, 256)
        total = group.all_reduce(y.clone())

        def run(exchange):
            torch.cuda._sleep(10**8 if not exchange else 3 * 10**8 if size > 1 and group.rank == 1 else 1)
            add_rms_norm(y if exchange else total, residual := torch.zeros_like(y), y[0], 1e-5, 1.0, exchange)
            return residual

        return run

    trial = Trial("It", [1, 2], partial(Exchange.open, ranks=group.size, width=256), draw)
    custom, (_, line) = judge(trial, group, torch.device("cuda"), timed=True)
    assert custom.wins == [True, False], line


def test_a_collective_is_timed_and_kept_only_where_it_is_faster(tmp_path):
    on_ranks(check_timing, 2, tmp_path)


def run_in_ranks(code, folder, monkeypatch):
    """An engine's ranks will run `code` as they start."""
    condition = 'import sys\nif "pronk_engine.runner.rank" in sys.orig_argv:'
    (folder / "sitecustomize.py").write_text(condition + code)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


TIME_THEM = """
    from pronk_engine.runner import collectives

    collectives.shares_gpu = lambda: False
"""
PLANT = """
    import torch.distributed as dist
    from pronk_engine.layers import mlp, streams as layer

    connect, mega = layer.hyper_connect, mlp.mega_experts

    def loses_a_term(streams, y, mix, boundary, exchange=None):
        lost = exchange and dist.get_rank() == 1 and len(y) > 4
        return connect(streams, y * 0 if lost else y, mix, boundary, exchange)

    def loses_a_pair(x, routes, *rest):
        routes.experts[:1, :1] = -1 if dist.get_rank() == 1 else routes.experts[:1, :1]
        return mega(x, routes, *rest)

    layer.hyper_connect, mlp.mega_experts = loses_a_term, loses_a_pair
"""


def test_whole_models_agree_and_a_planted_fault_is_caught_at_start_up(tmp_path, monkeypatch, caplog):
    plain = write_checkpoint(tmp_path / "plain", SMALL_GLM)
    folder, prompt = write_fp8_twin(plain, tmp_path / "fp8"), random_tokens(1030)
    limits = {"max_num_batched_tokens": 1024, "max_num_seqs": 1, "num_gpu_blocks_override": 16}
    limits |= {"tensor_parallel_size": 2, "enforce_eager": True, "max_step_ms": 10_000}
    caplog.set_level(logging.INFO)

    def run(**options):
        caplog.clear()
        with Engine(EngineConfig(str(folder), device="cuda", **limits, **options)) as engine:
            sampling = SamplingParams(max_tokens=20, ignore_eos=True, logprobs=0, prompt_logprobs=0, seed=0)
            [reply] = engine.generate([prompt], sampling)
        [exact] = InProcess(plain).generate([prompt + reply.tokens], 1, prompt_logprobs=0)
        logprobs = [entry.logprob for entry in reply.prompt_logprobs + reply.logprobs]
        return logprobs[:1029], gap(logprobs, exact.logprobs[:-1]), caplog.text

    sliced, sliced_error, log = run(disable_custom_all_reduce=True)
    assert "No custom collective is used" in log
    fused, fused_error, log = run(enable_expert_parallel=True)
    assert "The fused all-reduce is used" in log
    assert "MegaMoE is used" in log
    run_in_ranks(PLANT, tmp_path, monkeypatch)
    _, planted_error, log = run(enable_expert_parallel=True)
    assert "The fused all-reduce is not used: at a batch of 8, its result differs" in log
    assert "MegaMoE is not used: at a batch of 512, its result differs" in log

    print(f"apart: {gap(fused, sliced):.4f}; from float32: {sliced_error:.4f}, {fused_error:.4f}, {planted_error:.4f}")
    assert gap(fused, sliced) < sliced_error
    assert max(fused_error, planted_error) < 1.2 * sliced_error


@pytest.mark.parametrize("model", ["glm", "minimax"])
def test_an_engine_times_its_collectives_and_answers_with_whichever_win(model, tmp_path, monkeypatch, caplog):
    raw = SMALL_GLM if model == "glm" else tiny_minimax(hidden=256, block=128, num_experts_per_tok=8)
    plain = write_checkpoint(tmp_path / "plain", raw)
    folder = write_fp8_twin(plain, tmp_path / "fp8") if model == "glm" else plain
    options = {"max_num_batched_tokens": 512, "max_num_seqs": 1, "num_gpu_blocks_override": 4}
    options |= {"tensor_parallel_size": 2, "enable_expert_parallel": True}
    run_in_ranks(TIME_THEM, tmp_path, monkeypatch)
    caplog.set_level(logging.INFO)

    with Engine(EngineConfig(str(folder), device="cuda", **options)) as engine:
        [reply] = engine.generate([random_tokens(40)], SamplingParams(max_tokens=60, ignore_eos=True, logprobs=0))

    print(caplog.text)
    assert re.search(r"The fused all-reduce is .* 64: \d+/\d+", caplog.text)
    assert re.search(r"MegaMoE is .* 512: \d+/\d+" if model == "glm" else "MegaMoE .* needs block FP8", caplog.text)
    [exact] = InProcess(plain).generate([random_tokens(40) + reply.tokens], 1, prompt_logprobs=0)
    assert gap([entry.logprob for entry in reply.logprobs], exact.logprobs[39:99]) < (0.12 if model == "glm" else 0.06)
