"""The peers' kernels for absorbed attention over chosen rows, each behind the same call."""

from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kernel_bench import peers
from kernel_bench.inputs import DEVICE
from pronk_kernels.gemm.fp8 import FP8

DIM = 512
ROPE = 64  # DeepSeek's extra channels, which GLM fills with zeros
PAGE = 64  # of FlashMLA's FP8 cache
FLASH_MLA = {"vllm": "vllm.third_party.flashmla.flash_mla_interface", "sgl": "flash_mla", "tokenspeed": "flash_mla"}
# sgl keeps its Hopper kernels apart, and can skip the softmax's statistics.
OPTIONS: dict[str, dict[str, Any]] = {"vllm": {}, "sgl": {"use_legacy": True}, "tokenspeed": {}}
PREFILL_OPTIONS = OPTIONS | {"sgl": {"use_legacy": True, "return_log2_lse": False}}

Call = Callable[[], Tensor]


class Chosen(NamedTuple):
    """What each token attends to."""

    rows: Tensor  # [rows, DIM] bf16
    indices: Tensor  # [tokens, most] int32: a token's rows, then -1
    scale: float
    pool: int = 1  # the indices come in aligned runs of this many, of which a token's last may be cut short
    queries: int = 1  # tokens a sequence, in decode

    @property
    def lengths(self) -> Tensor:
        return (self.indices >= 0).sum(1, dtype=torch.int32)

    def trimmed(self, multiple: int) -> Tensor:
        """The indices, as narrow as they can be in steps of `multiple`."""
        most = int(self.lengths.max())
        return F.pad(self.indices[:, :most], (0, -most % multiple), value=-1).contiguous()


class Kernel(NamedTuple):
    plan: Callable[[Tensor, Chosen], Call]  # does all that can be done before q is written
    heads: tuple[int, ...] = ()  # the counts that it takes, if not all
    dim: int = DIM  # of q

    def bind(self, tokens: int, heads: int, chosen: Chosen) -> tuple[Tensor, Call]:
        """A place for q [tokens, heads, DIM], and the call that attends with it. Padding is zero, and never copied."""
        padded = next((count for count in self.heads if count >= heads), heads)
        q = chosen.rows.new_zeros(tokens, padded, self.dim)
        call = self.plan(q, chosen)
        return q[:, :heads, :DIM], lambda: call()[:, :heads]


def load_flash_mla(build: str) -> ModuleType:
    return peers.load_apart(build, FLASH_MLA[build])


def flash_mla(build: str, q: Tensor, chosen: Chosen) -> Call:
    """The prefill kernel, which also serves for decode over a bf16 cache."""
    attend = load_flash_mla(build).flash_mla_sparse_fwd
    rows, indices = chosen.rows[:, None], chosen.trimmed(128)[:, None]
    # Lengths select another kernel, which has nothing to gain when every row is full.
    lengths = chosen.lengths if (indices < 0).any() else None
    return lambda: attend(q, rows, indices, chosen.scale, DIM, topk_length=lengths, **PREFILL_OPTIONS[build])[0]


def flash_mla_fp8(build: str, q: Tensor, chosen: Chosen) -> Call:
    """The decode kernel. It takes no lengths for these formats, and plans its splits in its first call."""
    module = load_flash_mla(build)
    rope = q.shape[2] - DIM
    attend = partial(
        module.flash_mla_with_kvcache,
        q.unflatten(0, (-1, chosen.queries)),
        pack_rows(chosen.rows, rope).unflatten(0, (-1, PAGE, 1)),
        None,
        None,
        DIM,
        module.get_mla_metadata()[0],
        softmax_scale=chosen.scale,
        is_fp8_kvcache=True,
        indices=chosen.trimmed(64).unflatten(0, (-1, chosen.queries)),
        **OPTIONS[build],
        **({} if rope else {"kv_format": "V32_NO_ROPE"}),
    )
    return lambda: attend()[0].flatten(0, 1)


def pack_rows(rows: Tensor, rope: int) -> Tensor:
    """FlashMLA's FP8 rows, as bytes: the codes, a float32 scale for each 128, and `rope` bf16 zeros."""
    groups = rows.unflatten(1, (-1, 128)).float()
    # The kernel rounds the scales to bf16.
    scales = (groups.abs().amax(2) / 448).clamp(min=1e-8).bfloat16().float()
    codes = groups.div_(scales[..., None]).clamp_(-448, 448).to(FP8).flatten(1)
    return torch.cat([part.view(torch.uint8) for part in (codes, scales, rows.new_zeros(len(rows), rope))], 1)


def flashinfer(fp8: bool, q: Tensor, chosen: Chosen) -> Call:
    """The fa3 kernel. Each token is a request, whose pages are its pools: no slower than vLLM's pages of one row."""
    mla = peers.flashinfer_mla()
    rows, scales = chosen.rows, {}
    if fp8:
        scale = float(rows.abs().max()) / 448
        rows, scales = (rows.float() / scale).to(FP8), {"ckv_scale": scale, "kpe_scale": 1.0}
    page = chosen.pool
    cache, firsts = rows.view(-1, page, DIM), chosen.indices[:, ::page]
    starts = F.pad((firsts >= 0).sum(1).cumsum(0), (1, 0)).int().cpu()
    requests = torch.arange(len(q) + 1, dtype=torch.int32)
    wrapper = mla.BatchMLAPagedAttentionWrapper(_workspace(), backend="fa3")
    wrapper.plan(
        metadata=mla.MLAPlanMetadata.csr(requests, starts, firsts[firsts >= 0] // page, chosen.lengths.cpu()),
        num_heads=q.shape[1],
        head_dim_ckv=DIM,
        head_dim_kpe=0,
        page_size=page,
        causal=False,
        sm_scale=chosen.scale,
        q_data_type=q.dtype,
        kv_data_type=cache.dtype,
        query_layout="split",
        kv_cache_layout="split",
    )
    return lambda: wrapper.run(query=(q, q[..., DIM:]), kv_cache=(cache, cache[..., DIM:]), **scales)


@cache
def _workspace() -> Tensor:
    return torch.empty(2**27, dtype=torch.uint8, device=DEVICE)


WHOLE = (64, 128)
OVER_BF16 = {
    "vllm": Kernel(partial(flash_mla, "vllm"), (8, 16, 32, *WHOLE)),
    "sgl": Kernel(partial(flash_mla, "sgl"), WHOLE),
    "tokenspeed": Kernel(partial(flash_mla, "tokenspeed"), WHOLE),
    "flashinfer": Kernel(partial(flashinfer, False)),
}
OVER_FP8 = {
    "vllm": Kernel(partial(flash_mla_fp8, "vllm"), WHOLE, DIM + ROPE),
    "sgl": Kernel(partial(flash_mla_fp8, "sgl"), WHOLE),
    "tokenspeed": Kernel(partial(flash_mla_fp8, "tokenspeed"), WHOLE, DIM + ROPE),
    "flashinfer": Kernel(partial(flashinfer, True)),
}
