"""The padded batches that get a CUDA graph."""

from collections.abc import Sequence
from typing import NamedTuple

from pronk_engine.step import Capacity
from pronk_kernels.layout import TILE, Shape, Span

DECODE_TOKENS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
SHORT_TOKENS = (16, 32, 64, 128, 192, 256, 384, 512, 768)
# Launching GLM's kernels one by one can take a host 150 ms, which is what the GPU takes for the last of these.
LONG_TOKENS = (1024, 1280, 1536, 2048, 2560, 3072, 3584, 4096, 5120, 6144, 7168, 8192, 9216, 10_240)
FEW_SEQS = 8


class Bucket(NamedTuple):
    shape: Shape
    known: tuple[Span, ...] = ()  # as in `Layout`

    def holds(self, shape: Shape, spans: Sequence[Span]) -> bool:
        fits = all(size <= room for size, room in zip(shape, self.shape, strict=True))
        return fits and all(span.start == own.start for span, own in zip(spans, self.known, strict=False))


def graph_buckets(capacity: Capacity) -> list[Bucket]:
    """Cheapest first, so a batch takes the first that holds it. Larger batches keep the GPU busy without a graph."""
    largest = largest_shape(capacity)

    def mixed(limit: int, seqs: int) -> Bucket:
        tokens = min(limit, largest.tokens)
        seqs = min(seqs, largest.seqs, tokens)
        # A prompt's first and last tiles may be partial. Even an empty tile costs time, so not every sequence gets two.
        prompts = min(seqs, max(FEW_SEQS, tokens // 32))
        return Bucket(Shape(tokens, seqs, min(tokens // TILE + 2 * prompts, tokens)))

    decodes = min(largest.tokens, largest.seqs * (1 + capacity.drafts))
    buckets = [Bucket(Shape(min(tokens, decodes), min(tokens, largest.seqs), 0)) for tokens in DECODE_TOKENS]
    buckets += [mixed(limit, seqs) for limit in SHORT_TOKENS for seqs in (FEW_SEQS, largest.seqs)]
    for limit in LONG_TOKENS:
        if limit <= min(largest.tokens, capacity.max_model_len):  # one prompt from its start has faster kernels
            buckets.append(Bucket(Shape(limit, 1, limit // TILE), (Span(0, 0, limit),)))
        buckets.append(mixed(limit, largest.seqs))
    return list(dict.fromkeys(buckets))


def largest_shape(capacity: Capacity) -> Shape:
    """No batch is larger, in any of its sizes."""
    tokens = min(capacity.max_num_batched_tokens, capacity.max_num_seqs * capacity.max_model_len)
    seqs = min(capacity.max_num_seqs, tokens)
    return Shape(tokens, seqs, min(tokens // TILE + 2 * seqs, tokens))


def eager_buckets(capacity: Capacity) -> list[Bucket]:
    """Batches beyond the graphs', close enough together that running them compiles every kernel variant."""
    tokens, seqs, _ = largest_shape(capacity)
    sizes = (tokens >> shift for shift in range(tokens.bit_length()))
    return [Bucket(Shape(size, min(seqs, size), size // TILE)) for size in sizes if size > LONG_TOKENS[-1]]
