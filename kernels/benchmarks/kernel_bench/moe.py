"""The expert layer, from bf16 to bf16, with given routes.

Block FP8 layers have plain SiLU and no shared expert, as their peers do. The MXFP8 layer is MiniMax-M3's, whole.
The FP4 layers are DeepSeek-V4's routed experts, and their rival is our own block FP8 layer on the same values.
"""

from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kernel_bench import peers, tilings
from kernel_bench.case import Benchmark, Case, Contender, Work
from kernel_bench.inputs import (
    DEVICE,
    as_block_fp8,
    count_calls,
    fp4_weight,
    fp8_weight,
    mx_weight,
    randn,
    require_blocks,
    rotate,
)
from pronk_kernels.activation import Swiglu
from pronk_kernels.gemm.fp8 import Matrix, dequantize
from pronk_kernels.gemm.mx import GROUP
from pronk_kernels.moe.experts import experts as our_experts
from pronk_kernels.moe.routing import Routes

VLLM_MOE = "vllm.model_executor.layers.fused_moe"
VLLM_EXPERTS = {"vllm-triton": "TritonExperts", "vllm-deepgemm": "DeepGemmExperts"}
Kind = Literal["fp8", "mx", "fp4"]
WEIGHT_BYTES = {"fp8": 1, "mx": 1 + 1 / GROUP, "fp4": 1 / 2 + 1 / GROUP}


class Layer(NamedTuple):
    kind: Kind = "fp8"
    form: Swiglu = Swiglu()
    shared: bool = False  # one more expert, numbered last, which every token takes
    std: float = 1.0  # of the activations


PLAIN = Layer()
# Its activations are large enough for the limit to act.
MINIMAX_LAYER = Layer("mx", Swiglu(7, 1.702, 1), shared=True, std=3.0)
FP4_LAYER = Layer("fp4", Swiglu(10.0))


def uniform(tokens: int, experts: int, top_k: int) -> Tensor:
    return torch.rand(tokens, experts, device=DEVICE).topk(top_k).indices


def skewed(tokens: int, experts: int, top_k: int) -> Tensor:
    """Two thirds of the experts get nothing, and the rest are chosen by Zipf's law."""
    live = torch.randperm(experts, device=DEVICE)[: max(top_k, experts // 3)]
    popularity = 1 / torch.arange(1, len(live) + 1, device=DEVICE)
    return live[torch.multinomial(popularity.repeat(tokens, 1), top_k)]


def balanced(rows: int, experts: int, top_k: int) -> Tensor:
    """Exactly `rows` for each expert, shuffled: what a rank receives under expert parallelism."""
    assert top_k == 1
    return (torch.randperm(rows * experts, device=DEVICE) % experts)[:, None]


def reference(form: Swiglu, rows: Tensor, x: Tensor, routes: Routes, gate_up: Matrix, down: Matrix) -> Tensor:
    """No activation is quantised here, so any block FP8 layer is 0.04 to 0.05 away."""
    limit = torch.inf if form.limit is None else form.limit
    x, chosen, weights = x[rows].float(), routes.experts[rows], routes.weights[rows]
    out = torch.zeros_like(x)
    for expert in chosen.unique().tolist():
        first, second = (dequantize(Matrix(values[expert], scales[expert])) for values, scales in (gate_up, down))
        gate, up = F.linear(x, first).clamp(max=limit).chunk(2, 1)
        inner = F.silu(form.alpha * gate) / form.alpha * (up.clamp(min=-limit) + form.shift)
        out += F.linear(inner, second) * (weights * (chosen == expert)).sum(1, keepdim=True)
    return out


class VllmLayer:
    """vLLM's layer around one of its expert classes."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.layers: dict[int, Any] = {}  # a layer holds its scales, so each copy of the weights has its own

    def __call__(self, x: Tensor, routes: Routes, gate_up: Matrix, down: Matrix) -> Tensor:
        if id(gate_up.scales) not in self.layers:
            self.layers[id(gate_up.scales)] = self._make(routes.experts.shape[1], gate_up, down)
        silu = peers.load(VLLM_MOE).MoEActivation.SILU
        return self.layers[id(gate_up.scales)].apply(
            x, gate_up.values, down.values, routes.weights, routes.experts, silu, len(down.values), None, False
        )

    def _make(self, top_k: int, gate_up: Matrix, down: Matrix) -> Any:
        moe = peers.load(VLLM_MOE)
        _start_workspace()
        experts, hidden, width = down.values.shape
        config = moe.FusedMoEConfig(
            num_experts=experts,
            experts_per_token=top_k,
            hidden_dim=hidden,
            intermediate_size=width,
            num_local_experts=experts,
            num_logical_experts=experts,
            activation=moe.MoEActivation.SILU,
            device=DEVICE,
            routing_method=moe.RoutingMethodType.TopK,
            moe_parallel_config=moe.FusedMoEParallelConfig.make_no_parallel(),
            in_dtype=torch.bfloat16,
        )
        scales = moe.config.fp8_w8a8_moe_quant_config(gate_up.scales, down.scales, block_shape=[128, 128])
        local = peers.load(f"{VLLM_MOE}.prepare_finalize").MoEPrepareAndFinalizeNoDPEPModular()
        return moe.modular_kernel.FusedMoEKernel(local, getattr(moe, self.kind)(config, scales))


@cache
def _start_workspace() -> None:
    peers.load("vllm.v1.worker.workspace").init_workspace_manager(torch.device(DEVICE))


@lru_cache(maxsize=1)
def layer_weights(kind: Kind, hidden: int, width: int, experts: int) -> tuple[Matrix, Matrix]:
    torch.manual_seed(0)
    make: Callable[..., Matrix] = fp4_weight if kind == "fp4" else mx_weight if kind == "mx" else fp8_weight
    return make(experts, 2 * width, hidden), make(experts, hidden, width)


def fp8_rival(ours: Contender, weights: tuple[Matrix, Matrix], routes: list[Routes], bytes_read: float) -> Contender:
    """Our layer on block FP8 copies of FP4 `weights`. A call is known by its routes."""

    @cache
    def copies() -> dict[int, tuple[Matrix, ...]]:
        turns = (rotate(as_block_fp8(weight), len(routes), bytes_read) for weight in weights)
        return dict(zip(map(id, routes), zip(*turns, strict=True), strict=True))

    return lambda x, own, *_: ours(x, own, *copies()[id(own)])


def build(
    choose: Callable[[int, int, int], Tensor],
    size: int,
    most_calls: int,
    hidden: int,
    width: int,
    experts: int,
    top_k: int = 1,
    layer: Layer = PLAIN,
) -> Case:
    """Inputs are (x, routes, gate_up, down). Each call of a graph has routes of its own."""

    def draw() -> Routes:
        chosen = choose(size, experts, top_k).int().contiguous()
        weights = torch.randn(chosen.shape, device=DEVICE).mul_(0.5).softmax(1)
        if layer.shared:
            return Routes(F.pad(chosen, (0, 1), value=experts), F.pad(weights, (0, 1), value=1))
        return Routes(chosen, weights)

    def weight_bytes(routes: list[Routes]) -> float:
        codes = sum(len(each.experts.unique()) for each in routes) / len(routes) * 3 * hidden * width
        return codes * WEIGHT_BYTES[layer.kind]

    def work(routes: list[Routes]) -> Work:
        flops = 6 * routes[0].experts.numel() * hidden * width
        return Work(flops, weight_bytes(routes) + 2 * x.nbytes, "bf16" if mx else "fp8")

    ours, mx = partial(our_experts, form=layer.form), layer.kind == "mx"
    weights = layer_weights(layer.kind, hidden, width, experts + layer.shared)
    torch.manual_seed(1)
    routes = [draw()]
    x = randn(len(routes[0].experts), hidden, std=layer.std)
    routes += [draw() for _ in range(count_calls(work(routes), most_calls) - 1)]
    gate_ups, downs = (rotate(weight, len(routes), weight_bytes(routes)) for weight in weights)
    pairs, rivals = routes[0].experts.numel(), dict[str, Contender]()
    if layer.kind == "fp4":
        rivals["fp8"] = fp8_rival(ours, weights, routes, weight_bytes(routes) / WEIGHT_BYTES["fp4"])
        forced = tilings.of_fp4_experts(ours, pairs, experts)
    else:
        rivals |= {} if mx else {name: VllmLayer(kind) for name, kind in VLLM_EXPERTS.items()}
        forced = tilings.of_experts(ours, pairs, experts + layer.shared, mx)
    return Case(
        inputs=[(x, *rest) for rest in zip(routes, gate_ups, downs, strict=True)],
        ours=ours,
        peers=rivals,
        reference=partial(reference, layer.form),
        tolerance=0.008 if mx else 0.06,  # each rounding to bf16 costs 0.0017
        work=work(routes),
        tilings=forced,
    )


def validate(hidden: int, width: int, experts: int, top_k: int = 1) -> None:
    require_blocks(hidden=hidden, width=width)
    if top_k > experts:
        raise ValueError(f"--top-k ({top_k}) cannot exceed --experts ({experts})")


GLM = {"hidden": 4096, "width": 512, "experts": 288, "top_k": 8}
FLASH = {"hidden": 4096, "width": 2048, "experts": 32}
PRO = {"hidden": 7168, "width": 3072, "experts": 48}
MINIMAX = {"hidden": 6144, "width": 768, "experts": 128, "top_k": 4}
FLASH_TP4 = {"hidden": 4096, "width": 512, "experts": 256, "top_k": 6}
PRO_TP8 = {"hidden": 7168, "width": 384, "experts": 384, "top_k": 6}
TOKENS = (1, 16, 64, 256, 2048, 13312)
FP4_TOKENS = (1, 16, 32, 64, 512, 2048, 8192)
MINIMAX_TOKENS = (1, 16, 32, 64, 256, 1024, 13312)
ROWS_AN_EXPERT = (1, 4, 32, 256, 1536)
_fp4_tokens, _fp4_rows = (partial(build, choose, layer=FP4_LAYER) for choose in (uniform, balanced))
BENCHMARKS = (
    Benchmark("moe-glm-tp4", partial(build, uniform), GLM, TOKENS, validate),
    Benchmark("moe-glm-skewed", partial(build, skewed), GLM, (64, 2048, 13312), validate),
    Benchmark("moe-glm-tp8", partial(build, uniform), GLM | {"width": 256}, TOKENS, validate),
    Benchmark("moe-deepseek-flash", partial(build, balanced), FLASH, ROWS_AN_EXPERT, validate),
    Benchmark("moe-deepseek-pro", partial(build, balanced), PRO, ROWS_AN_EXPERT, validate),
    Benchmark("moe-minimax-mxfp8", partial(build, uniform, layer=MINIMAX_LAYER), MINIMAX, MINIMAX_TOKENS, validate),
    Benchmark("moe-fp4-flash-tp4", _fp4_tokens, FLASH_TP4, FP4_TOKENS, validate),
    Benchmark("moe-fp4-flash-tp8", _fp4_tokens, FLASH_TP4 | {"width": 256}, FP4_TOKENS, validate),
    Benchmark("moe-fp4-flash-ep8", _fp4_rows, FLASH, ROWS_AN_EXPERT, validate),
    Benchmark("moe-fp4-pro-tp8", _fp4_tokens, PRO_TP8, FP4_TOKENS, validate),
    Benchmark("moe-fp4-pro-ep8", _fp4_rows, PRO, ROWS_AN_EXPERT, validate),
)
