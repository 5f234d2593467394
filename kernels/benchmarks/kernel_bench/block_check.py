"""References for block-sparse attention. A selection is a set, and blocks that all but tie may trade places."""

from itertools import combinations, islice

import torch
import torch.nn.functional as F
from torch import Tensor

from kernel_bench.case import relative_distance
from kernel_bench.inputs import PAGE
from pronk_kernels.layout import Layout

TOP = 16
# Of a score. Tensor cores keep about 14 bits of an FP8 sum, and FlashInfer's top-k puts indices in up to 11 low bits.
TIE = 1e-3
MOST_SELECTIONS = 20  # of one token, that differ only in ties


def score(tokens: Tensor, q: Tensor, keys: Tensor, layout: Layout) -> Tensor:
    """[tokens, blocks]: each earlier block's largest q . key, then +inf for the token's own, then -inf."""
    owns = (layout.positions[tokens] // PAGE).tolist()
    scores = torch.full((len(tokens), max(TOP, *owns) + 1), -torch.inf, device=q.device)
    for row, token, own in zip(scores, tokens.tolist(), owns, strict=True):
        pages = layout.page_table[layout.token_slots[token], :own]
        row[:own] = (_take(keys, pages) @ q[token, 0].to(keys.dtype).float()).amax(1)
        row[own] = torch.inf
    return scores


def selection_distance(blocks: Tensor, scores: Tensor) -> float:
    """By what fraction a block that was left out beats one that was chosen, at worst.

    Infinite if a token has too few blocks, one twice or one from its future, or lacks its own.
    """
    if blocks.shape != (len(scores), 1, TOP) or blocks.min() < -1 or blocks.max() >= scores.shape[1]:
        return torch.inf
    blocks, visible = blocks[:, 0].long(), scores > -torch.inf
    chosen = F.pad(torch.zeros_like(visible), (1, 0)).scatter_(1, blocks + 1, True)[:, 1:]
    due = visible.sum(1).clamp(max=TOP)
    if ((chosen & visible).sum(1) != due).any() or ((blocks >= 0).sum(1) != due).any():
        return torch.inf
    worst, rival = scores.masked_fill(~chosen, torch.inf).amin(1), scores.masked_fill(chosen, -torch.inf).amax(1)
    return float(torch.where(rival > worst, (rival - worst) / worst.abs(), 0).max())


def attend(token: int, blocks: Tensor, q: Tensor, kv: Tensor, layout: Layout) -> Tensor:
    """One token's float32 attention over its `blocks`, of which any may be -1."""
    blocks = blocks[blocks >= 0]
    positions = blocks[:, None] * PAGE + torch.arange(PAGE, device=q.device)
    rows = _take(kv, layout.page_table[layout.token_slots[token], blocks])[positions <= layout.positions[token]]
    keys, values = rows.unbind(1)
    return torch.softmax(q[token].float() @ keys.T * q.shape[2] ** -0.5, 1) @ values


def attend_selected(tokens: Tensor, q: Tensor, kv: Tensor, scores: Tensor, layout: Layout) -> Tensor:
    """[tokens, selections, heads, dim]: attention under each selection that a tie allows. Some come twice."""
    outputs = [
        torch.stack([attend(token, blocks, q, kv, layout) for blocks in _selections(row)])
        for token, row in zip(tokens.tolist(), scores, strict=True)
    ]
    places = torch.arange(max(map(len, outputs)), device=q.device)
    return torch.stack([output[places % len(output)] for output in outputs])


def nearest_distance(got: Tensor, allowed: Tensor) -> float:
    """From whichever of its allowed outputs is nearest to each row."""
    if got.shape != allowed[:, 0].shape:
        return torch.inf
    nearest = (got[:, None] - allowed).flatten(2).norm(dim=2).argmin(1)
    return relative_distance(got, allowed[torch.arange(len(got), device=got.device), nearest])


def _selections(scores: Tensor) -> list[Tensor]:
    """The best first."""
    ranked, order = scores.sort(descending=True)
    if ranked[TOP] == -torch.inf:
        return [order[ranked > -torch.inf]]
    margin = TIE * ranked[TOP].abs()
    certain, possible = int((ranked > ranked[TOP] + margin).sum()), int((ranked >= ranked[TOP - 1] - margin).sum())
    ties = islice(combinations(range(certain, possible), TOP - certain), MOST_SELECTIONS)
    return [order[[*range(certain), *places]] for places in ties]


def _take(cache: Tensor, pages: Tensor) -> Tensor:
    # Not every device can index FP8.
    return cache.view(torch.uint8)[pages].view(cache.dtype).float()
