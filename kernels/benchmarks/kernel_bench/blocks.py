"""MiniMax-M3's sparse attention on one rank of four: the indexer and attention in decode, and both in prefill.

The calls of a graph are like a model's layers: they share the batch, and each has a cache of its own.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from kernel_bench import block_check
from kernel_bench.block_check import TIE, TOP
from kernel_bench.block_peers import Batch, FlashInfer, Peer, Vllm, ascending, index_query
from kernel_bench.case import Benchmark, Case, Contender, Work
from kernel_bench.inputs import DEVICE, PAGE, as_in_a_graph, count_calls, count_copies, fp8_randn, lay_out, randn
from pronk_kernels.attention.blocks import block_attention, select_blocks
from pronk_kernels.layout import Layout, Span

HEADS, DIM = 16, 128
SCALE = DIM**-0.5
MAX_LENGTH = 2**20
# Both sides read the same cache, so its rounding is no error. Each rounding to bf16 costs 0.0017.
TOLERANCE = 0.006


def caches(fp8: bool, calls: int, bytes_read: float, *shape: int) -> list[Tensor]:
    """A cache for each call, as copies that take turns."""
    copies = [(fp8_randn if fp8 else randn)(*shape) for _ in range(count_copies(calls, bytes_read))]
    return [copies[call % len(copies)] for call in range(calls)]


def lay_out_decode(seqs: int, context: int, queries: int) -> tuple[Layout, Batch, int]:
    """The last `queries` tokens of each sequence, as we and as the peers see them, and the pages of their cache."""
    layout, pages = lay_out([Span(1 + seq, context - queries, queries) for seq in range(seqs)])
    return as_in_a_graph(layout, MAX_LENGTH), Batch.of(layout, decode=True), pages


def draw_blocks(layout: Layout) -> Tensor:
    """What an indexer would choose on random data, in the order of `select_blocks`."""
    own = layout.positions[:, None] // PAGE
    places = torch.arange(max(TOP, int(own.max())), device=DEVICE)
    drawn = torch.rand(len(own), len(places), device=DEVICE).masked_fill_(places >= own, -1).topk(TOP - 1).indices
    return torch.cat([drawn.where(drawn < own, -1), own], 1).int()[:, None]


def index_work(fp8: bool, layout: Layout) -> Work:
    """A token's own block needs no score, and nor do those of a token that has room for all."""
    own = layout.positions // PAGE
    scored = own * (own >= TOP)
    read = int(scored.view(layout.seqs, -1).amax(1).sum()) * PAGE * DIM * (1 if fp8 else 2)
    return Work(2 * int(scored.sum()) * PAGE * DIM, read + len(own) * (2 * DIM + 4 * TOP), "fp8" if fp8 else "bf16")


def attention_work(fp8: bool, layout: Layout, blocks: Tensor) -> Work:
    """A row that several tokens attend to is read once."""
    blocks, tokens = blocks[:, 0].long(), len(blocks)
    rows = (layout.positions[:, None] + 1 - blocks * PAGE).clamp(max=PAGE) * (blocks >= 0)
    pages = layout.page_table[layout.token_slots[:, None], blocks.clamp(min=0)].long()
    by_page = rows.new_zeros(int(pages.max()) + 1).scatter_reduce_(0, pages.flatten(), rows.flatten(), "amax")
    read = int(by_page.sum()) * 2 * DIM * (1 if fp8 else 2)
    return Work(4 * int(rows.sum()) * HEADS * DIM, read + tokens * 4 * HEADS * DIM, "bf16")


def contenders(call: Callable[..., Tensor], rivals: dict[str, Peer]) -> dict[str, Contender]:
    return {name: partial(call, peer) for name, peer in rivals.items()}


def build_index(fp8: bool, seqs: int, most_calls: int, context: int, queries: int) -> Case:
    """Inputs are (q, keys, layout)."""
    torch.manual_seed(0)
    layout, batch, pages = lay_out_decode(seqs, context, queries)
    q, work = randn(seqs * queries, 1, DIM), index_work(fp8, layout)
    layers = caches(fp8, count_calls(work, most_calls), work.bytes, pages, PAGE, DIM)
    rounded = index_query(q, layers[0].dtype)
    rivals: dict[str, Peer] = {"vllm-triton": Vllm(batch), "flashinfer-cuda": FlashInfer(batch, cute=False)}
    if fp8:
        rivals["flashinfer-cute"] = FlashInfer(batch)
    return Case(
        inputs=[(q, keys, layout) for keys in layers],
        ours=lambda q, keys, layout: select_blocks(q, keys, layout, PAGE, TOP),
        peers=contenders(lambda peer, q, keys, layout: peer.select(rounded, keys), rivals),
        reference=block_check.score,
        distance=block_check.selection_distance,
        tolerance=TIE,
        work=work,
    )


def build_decode(fp8: bool, seqs: int, most_calls: int, context: int, queries: int) -> Case:
    """Inputs are (q, kv, blocks, layout)."""
    torch.manual_seed(0)
    layout, batch, pages = lay_out_decode(seqs, context, queries)
    q, blocks = randn(seqs * queries, HEADS, DIM), draw_blocks(layout)
    work, ordered = attention_work(fp8, layout, blocks), ascending(blocks)
    layers = caches(fp8, count_calls(work, most_calls), work.bytes, pages, PAGE, 2, DIM)
    rivals: dict[str, Peer] = {"vllm-triton": Vllm(batch)}
    if fp8:
        rivals["flashinfer-cuda"] = FlashInfer(batch)

    def reference(tokens: Tensor, q: Tensor, kv: Tensor, blocks: Tensor, layout: Layout) -> Tensor:
        return torch.stack([block_check.attend(token, blocks[token, 0], q, kv, layout) for token in tokens.tolist()])

    return Case(
        inputs=[(q, kv, blocks, layout) for kv in layers],
        ours=lambda q, kv, blocks, layout: block_attention(q, kv, blocks, layout, PAGE, SCALE),
        peers=contenders(lambda peer, q, kv, blocks, layout: peer.attend(q, kv, ordered), rivals),
        reference=reference,
        tolerance=TOLERANCE,
        work=work,
    )


def build_prefill(fp8: bool, tokens: int, most_calls: int, start: int) -> Case:
    """Inputs are (q, kv, index q, keys, layout): one sequence's chunk, which the engine runs outside a graph."""
    torch.manual_seed(0)
    layout, pages = lay_out([Span(1, start, tokens)])
    q, index_q = randn(tokens, HEADS, DIM), randn(tokens, 1, DIM)
    index, attention = index_work(fp8, layout), attention_work(fp8, layout, draw_blocks(layout))
    # An FP8 product takes half the time.
    work = Work(attention.flops + index.flops / (2 if fp8 else 1), attention.bytes + index.bytes, "bf16")
    calls = count_calls(work, most_calls)
    kvs, keys = (caches(fp8, calls, work.bytes, pages, PAGE, *row) for row in ((2, DIM), (DIM,)))
    batch, rounded = Batch.of(layout, decode=False), index_query(index_q, keys[0].dtype)
    rivals: dict[str, Peer] = {"vllm-triton": Vllm(batch), "vllm-untiled": Vllm(batch, tiled=False)}
    if fp8:
        rivals |= {"flashinfer-cuda": FlashInfer(batch, cute=False), "flashinfer-cute": FlashInfer(batch)}

    def ours(q: Tensor, kv: Tensor, index_q: Tensor, keys: Tensor, layout: Layout) -> Tensor:
        return block_attention(q, kv, select_blocks(index_q, keys, layout, PAGE, TOP), layout, PAGE, SCALE)

    def reference(tokens: Tensor, q: Tensor, kv: Tensor, index_q: Tensor, keys: Tensor, layout: Layout) -> Tensor:
        return block_check.attend_selected(tokens, q, kv, block_check.score(tokens, index_q, keys, layout), layout)

    return Case(
        inputs=[(q, kv, index_q, own_keys, layout) for kv, own_keys in zip(kvs, keys, strict=True)],
        ours=ours,
        peers=contenders(lambda peer, q, kv, _, keys, layout: peer.attend(q, kv, peer.select(rounded, keys)), rivals),
        reference=reference,
        distance=block_check.nearest_distance,
        tolerance=TOLERANCE,
        work=work,
    )


def validate(context: int, queries: int) -> None:
    if queries > context:
        raise ValueError(f"--queries ({queries}) cannot exceed --context ({context})")


CACHES = {"bf16": False, "fp8": True}
BENCHMARKS = (
    *(
        Benchmark(f"{name}-{cache}", partial(build, fp8), {"context": context, "queries": 1}, (1, 16, 64), validate)
        for name, build in (("index-decode", build_index), ("block-decode", build_decode))
        for cache, fp8 in CACHES.items()
        for context in (8192, 131072)
    ),
    *(
        Benchmark(f"block-prefill-{cache}", partial(build_prefill, fp8), {"start": 0}, (13312,))
        for cache, fp8 in CACHES.items()
    ),
)
