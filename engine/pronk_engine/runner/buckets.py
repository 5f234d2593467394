"""The padded shapes that get a CUDA graph."""

from pronk_engine.step import Capacity
from pronk_kernels.layout import TILE, Shape

DECODE_SEQS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
PREFILL_TOKENS = (16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 1280, 1536, 2048)
FEW_SEQS = 8


def graph_shapes(capacity: Capacity) -> list[Shape]:
    """Cheapest first, so a batch takes the first that holds it. Larger batches keep the GPU busy without a graph."""
    largest = largest_shape(capacity)
    shapes = [Shape(min(seqs, largest.seqs), min(seqs, largest.seqs), 0) for seqs in DECODE_SEQS]
    for limit in PREFILL_TOKENS:
        tokens = min(limit, largest.tokens)
        # A prompt's first and last tiles may be partial. Leave room for those of a few prompts.
        tiles = min(tokens // TILE + 2 * FEW_SEQS, tokens)
        shapes += [Shape(tokens, min(seqs, largest.seqs, tokens), tiles) for seqs in (FEW_SEQS, largest.seqs)]
    return list(dict.fromkeys(shapes))


def largest_shape(capacity: Capacity) -> Shape:
    """No batch is larger, in any of its sizes."""
    tokens = min(capacity.max_num_batched_tokens, capacity.max_num_seqs * capacity.max_model_len)
    seqs = min(capacity.max_num_seqs, tokens)
    return Shape(tokens, seqs, min(tokens // TILE + 2 * seqs, tokens))


def eager_shapes(capacity: Capacity) -> list[Shape]:
    """Shapes beyond the graphs', close enough together that running them compiles every kernel variant."""
    tokens, seqs, _ = largest_shape(capacity)
    sizes = (tokens >> shift for shift in range(tokens.bit_length()))
    return [Shape(size, min(seqs, size), size // TILE) for size in sizes if size > PREFILL_TOKENS[-1]]
