"""Multi-head latent attention over selected pools. Chooses among two kernels for the same function."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pronk_kernels.attention import masked
from pronk_kernels.attention.gathered.launch import Listing, gather
from pronk_kernels.attention.latents import latents_at, read_latents
from pronk_kernels.attention.masks import mask_keys
from pronk_kernels.gemm.by_head import by_head
from pronk_kernels.gemm.fp8 import Matrix
from pronk_kernels.layout import Layout
from pronk_kernels.op import op

# Masking costs a token its position times the heads. Gathering costs it the same at any position, and nearly the same
# for up to 32 heads. They meet at this product.
CROSSOVER = 16 * 14_336
EXPANDING = 500  # a key and value costs as much as this many queries' attention to it
FEWEST_MASKED = 1024  # queries: fewer leave SMs idle
# Gathering for 64 heads, less the link time that it saves, costs a head what masking does at this position. FP8 rows
# are gathered twice, for 32 heads each.
ALL_HEADS = 3000


def attend_pools_reference(
    q: Tensor, cache: Matrix, pools: Tensor, positions: Tensor, pool: int, scale: float
) -> Tensor:
    out = torch.zeros_like(q)
    for token, position in enumerate(positions.tolist()):
        rows = (pools[token][pools[token] >= 0, None] * pool + torch.arange(pool, device=q.device)).flatten()
        latents = latents_at(cache, rows[: len(rows) - -(position + 1) % pool]).to(q.dtype).float()
        out[token] = (q[token].float() @ latents.T * scale).softmax(-1) @ latents
    return out


@op(reference=attend_pools_reference)
def attend_pools(q: Tensor, cache: Matrix, pools: Tensor, positions: Tensor, pool: int, scale: float) -> Tensor:
    """Absorbed attention of each token over the latents of its pools, up to itself.

    q: [tokens, heads, 512], contiguous. pools: from `select_pools`, each standing for `pool` adjacent rows.
    Returns [tokens, heads, 512].
    """
    assert pool > 1  # which is how `gather` tells positions from lengths
    return gather(q, cache, Listing(pools, positions, pool), scale)


def absorbed_mla(
    q: Tensor,
    up: Tensor,
    cache: Matrix,
    pools: Tensor,
    positions: Tensor,
    pool: int,
    scale: float,
    out: Tensor | None = None,
) -> Tensor:
    """`sparse_mla` by gathering alone. The up-projections move to the query and the result, so nothing is expanded."""
    key_up, value_up = up.tensor_split([q.shape[2]], 1)
    absorbed = q.new_empty(*q.shape[:2], up.shape[2])
    by_head(q, key_up.mT, absorbed)
    attended = attend_pools(absorbed, cache, pools, positions, pool, scale)
    out = q.new_empty(*q.shape[:2], value_up.shape[1]) if out is None else out
    by_head(attended, value_up, out)
    return out


def sparse_mla_reference(
    q: Tensor, up: Tensor, cache: Matrix, pools: Tensor, pool: int, layout: Layout, scale: float
) -> Tensor:
    return absorbed_mla(q, up, cache, pools, layout.positions, pool, scale)


@op(reference=sparse_mla_reference)
def sparse_mla(q: Tensor, up: Tensor, cache: Matrix, pools: Tensor, pool: int, layout: Layout, scale: float) -> Tensor:
    """`attend_pools` between its up-projections, with each token served by the faster kernel.

    q: [tokens, heads, key], contiguous. up: [heads, key + value, 512]. Returns [tokens, heads, value].
    """
    tokens, heads, dim = q.shape
    out = q.new_empty(tokens, heads, up.shape[1] - dim)

    def absorb(part: slice) -> None:
        if part.stop > part.start:
            absorbed_mla(q[part], up, cache, pools[part], layout.positions[part], pool, scale, out[part])

    done = 0
    for part, seq, start in masked_runs(layout, heads) if dim == out.shape[2] == masked.DIM else ():
        absorb(slice(done, part.start))
        latents, places = read_latents(cache, layout, seq, start + part.stop - part.start)
        masks = mask_keys(pools[part], places, start, pool, layout.page_size)
        expanded = F.linear(latents, up.flatten(0, 1)).unflatten(1, (heads, -1))
        masked.masked_attention(q[part], expanded, masks, scale, out[part])
        done = part.stop
    absorb(slice(done, tokens))
    return out


class Run(NamedTuple):
    tokens: slice  # of the batch
    seq: int
    start: int  # the first one's position


def masked_runs(layout: Layout, heads: int) -> Iterator[Run]:
    """The tokens of each sequence that masking serves sooner, if that pays for expanding the keys before them."""
    first, crossover = 0, CROSSOVER // heads
    for seq, (_, start, count, *_) in enumerate(layout.known):
        early = min(count, crossover - start)
        if early >= FEWEST_MASKED and early * (crossover - start - early / 2) > EXPANDING * start:
            yield Run(slice(first, first + early), seq, start)
        first += count


def masking_wins(layout: Layout, heads: int, fp8: bool) -> bool:
    """Whether `heads` heads for every token take less time than all heads for as small a share of the tokens."""
    tokens, runs = (
        len(layout.positions),
        [(part.stop - part.start, start) for part, _, start in masked_runs(layout, heads)],
    )
    # A gathered token costs what a masked one does at the crossover.
    saved = sum(count * (CROSSOVER // heads - start - count / 2) for count, start in runs)
    return bool(runs) and CROSSOVER // heads - saved / tokens < ALL_HEADS * (2 if fp8 else 1)
