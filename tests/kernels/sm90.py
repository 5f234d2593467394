"""Compiles for Hopper, without a GPU, every kernel that models launch. Prints a JSON line for each variant.

Usage: python -m tests.kernels.sm90 [MODEL ...], all by default. Each runs on the meta device, at its real widths.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from itertools import product

import torch
import triton
from triton.backends.compiler import GPUTarget

from pronk_engine.cache import Cache
from pronk_engine.config import EngineConfig
from pronk_engine.models.release import Release
from pronk_engine.parallel.group import Group
from pronk_engine.request import SamplingParams
from pronk_engine.runner.buckets import eager_buckets, graph_buckets
from pronk_engine.runner.capacity import wanted_capacity
from pronk_engine.runner.device import Device
from pronk_engine.runner.sampler import Sampler
from pronk_engine.weights.reader import Weights
from pronk_kernels.activation import Swiglu
from pronk_kernels.attention.gathered import sparse_attention
from pronk_kernels.batch import open_batch
from pronk_kernels.collectives.peers import Peers
from pronk_kernels.collectives.reduce import Exchange
from pronk_kernels.drafting import skip_accepted
from pronk_kernels.gemm.fp8 import FP8, Matrix
from pronk_kernels.layout import Layout
from pronk_kernels.logprobs import logprobs
from pronk_kernels.mhc import Boundary, hyper_connect
from pronk_kernels.moe.experts import experts
from pronk_kernels.moe.mega import Mailbox, mega_experts
from pronk_kernels.moe.routing import Routes
from pronk_kernels.norm import add_rms_norm
from tests import releases

MODELS = {
    "glm-tp4": (releases.glm(num_hidden_layers=4), 4),
    "glm-tp4-drafts": (releases.glm(num_hidden_layers=4), 4, False, False, 3),
    "glm-tp8": (releases.glm(num_hidden_layers=4), 8),
    "glm-tp4-fp8-cache": (releases.glm(num_hidden_layers=4), 4, True),
    "glm-ep4": (releases.glm(num_hidden_layers=4), 4, False, True),
    "minimax-tp4": (releases.minimax(num_hidden_layers=3), 4),
    "minimax-tp8-fp8-cache": (releases.minimax(num_hidden_layers=3), 8, True),
    "minimax-ep4": (releases.minimax(num_hidden_layers=3), 4, False, True),
    "flash-tp4-drafts": (releases.deepseek(num_hidden_layers=4), 4, False, False, 3),
    "flash-tp4-fp8": (releases.deepseek(experts="fp8", num_hidden_layers=4), 4, True),
    "pro-tp8": (releases.deepseek("pro", num_hidden_layers=4), 8),
    "pro-tp8-drafts": (releases.deepseek("pro", num_hidden_layers=4), 8, False, False, 3),
    "pro-ep16": (releases.deepseek("pro", num_hidden_layers=4), 16, False, True),
    "smollm2": (releases.SMOLLM2 | {"num_hidden_layers": 1}, 1),
    "llama-8b": (releases.LLAMA_8B | {"num_hidden_layers": 1}, 1),
    "granite": (releases.GRANITE | {"num_hidden_layers": 1}, 1),
}


class NoDriver:
    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_instead_of_launching():
    """Returns the dict that compiled kernels will be collected in."""
    compiled, launch = {}, triton.JITFunction.run

    def run(function, *args, grid, warmup, **kwargs):
        kernel = launch(function, *args, grid=grid, warmup=True, **kwargs)
        compiled[kernel.hash] = (f"{function.module}.{kernel.name}", kernel)

    triton.runtime.driver.set_active(NoDriver())
    triton.JITFunction.run = run
    return compiled


def resources(kernel):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {"registers": registers, "stack": stack, "shared": kernel.metadata.shared}


def run_model(raw, ranks, fp8_cache=False, expert_parallel=False, drafts=0):
    meta, release = torch.device("meta"), Release.parse(raw, {})
    capacity = wanted_capacity(
        EngineConfig("", num_speculative_tokens=drafts), release, Device(torch.device("cuda"), torch.bfloat16, 0)
    )
    cache = Cache(capacity.page_size, torch.bfloat16, meta, fp8_cache, drafts)
    weights = Weights(release.dummy(), Group(0, ranks), meta, torch.bfloat16, True, expert_parallel=expert_parallel)
    model = release.architecture(release.config, weights, cache)
    cache.allocate(2, 2)
    sampler = Sampler(2, capacity.vocab_size, meta, weights.group, drafts)
    table = torch.empty(2, capacity.max_model_len // capacity.page_size, dtype=torch.int32, device=meta)
    for shape, known in graph_buckets(capacity) + eager_buckets(capacity):
        packed = table.new_empty(shape.offsets[-1])
        layout = Layout.view(packed, shape, table, capacity.page_size, capacity.max_model_len, known)
        open_batch(layout.positions, sampler.state.tokens, layout)
        hidden = model(layout.positions, layout)[: shape.seqs]
        logits = model.vocabulary.logits(hidden)
        tokens = sampler.sample(
            logits, layout.slots, layout.lengths, layout.drafts, [SamplingParams(top_k=1, top_p=0.5)]
        )
        logprobs(model.vocabulary.gather(logits), tokens, 5)
        if drafts and shape == (shape.seqs, shape.seqs, 0):
            skip_accepted(hidden, tokens, tokens, sampler.state, layout, hidden)
            model.draft(hidden, tokens, layout, 2, lambda *_, tokens=tokens: tokens)


def fp8_experts(count, hidden, width):
    sides = (2 * width, hidden), (hidden, width)
    return [Matrix(torch.empty(count, n, k, dtype=FP8), torch.empty(count, n // 128, k // 128)) for n, k in sides]


def run_expert_rank():
    """DeepSeek-V4-Flash's experts on one of eight ranks, each row for one expert. No model here does that."""
    with torch.device("meta"):
        gate_up, down = fp8_experts(32, 4096, 2048)
        for rows in (32, 8192):
            routes = Routes(torch.empty(rows, 1, dtype=torch.int32), torch.empty(rows, 1))
            experts(torch.empty(rows, 4096, dtype=torch.bfloat16), routes, gate_up, down, Swiglu(10.0))


def run_collectives():
    """No simulated rank uses them. GLM's experts take every tiling, and DeepSeek-V4-Pro's the largest."""

    def connect(ranks):
        return lambda size: Peers([torch.empty(size, dtype=torch.uint8)] * ranks, 1, torch.empty(1, dtype=torch.int64))

    with torch.device("meta"):
        empty = partial(torch.empty, dtype=torch.bfloat16)
        boundary = Boundary(empty(24, 16384), torch.empty(24), torch.empty(3), empty(4096), 1e-5, 1e-6, 20)
        hyper_connect(
            empty(9, 4, 4096), empty(9, 4096), torch.empty(9, 5, 4), boundary, Exchange.open(connect(8), 8, 4096)
        )
        add_rms_norm(empty(9, 6144), empty(9, 6144), torch.empty(6144), 1e-5, 1.0, Exchange.open(connect(8), 8, 6144))
        layers = (4, 73, 9, 4096, 2048, (64, 128, 256, 4096)), (8, 49, 7, 7168, 3072, (4096,))
        for ranks, held, choices, hidden, width, batches in layers:
            mailbox = Mailbox.open(connect(ranks), ranks, held, 4096, choices, hidden)
            weights = fp8_experts(held, hidden, width)
            for tokens in batches:
                routes = Routes(torch.empty(tokens, choices, dtype=torch.int32), torch.empty(tokens, choices))
                mega_experts(empty(tokens, hidden), routes, *weights, Swiglu(10.0), mailbox, tokens, shared=True)


def run_sparse_attention():
    """The public op, which no model here calls."""
    with torch.device("meta"):
        rows, indices = torch.empty(9, 512, dtype=torch.bfloat16), torch.empty(1000, 2176, dtype=torch.int32)
        for heads, lengths in product((16, 64), (None, indices.new_empty(1000))):
            sparse_attention(rows.new_empty(1000, heads, 512), rows, indices, 1.0, lengths)


RUNS = {name: partial(run_model, *model) for name, model in MODELS.items()}
RUNS |= {"expert-rank": run_expert_rank, "collectives": run_collectives, "sparse-attention": run_sparse_attention}

if __name__ == "__main__":
    kernels = compile_instead_of_launching()
    for model in sys.argv[1:] or RUNS:
        known = len(kernels)
        RUNS[model]()
        for name, kernel in list(kernels.values())[known:]:
            print(json.dumps({"model": model, "name": name, **resources(kernel)}))
