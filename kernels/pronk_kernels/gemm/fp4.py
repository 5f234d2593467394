"""FP4 weights: E2M1 codes, and for each 32 along a row one byte e. A value is its code x 2^(e - 127).

The kernel widens codes to E4M3, whose range takes up the differences between a row's exponents. One power of two for
the whole row is then left to apply to its sum. `pack` puts the bits where that takes the fewest instructions:

- Codes: int32 [N / 2, K / 128, 2 rows, 4 threads, 4 groups]. A word has columns 4t to 4t + 3 of a group and the four
  that lie 16 further, which is what thread t of four gives to an MMA. Nibble i has the magnitude of the ith of these.
  Bit 7 of byte i has the sign of the ith, and bit 3 that of the (i + 4)th.
- Scales: int32 [N / 128, K / 128, 128 rows]. The low nibble of byte j is group j's exponent, from 0 to `SPAN`. The high
  nibbles of bytes 3 and 2 are the exponent field of the row's float32 scale.

So a packed matrix can be cut only at multiples of 128 rows.
"""

import torch
from torch import Tensor

GROUP = 32
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
SPAN = 11  # E4M3's normal numbers hold every code times 2^-5 to 2^6
BIAS = 5  # a widened code is its value x 2^(its group's packed exponent - BIAS)
CHUNK = 2**25  # bytes of codes packed at a time
SIGNS = 1, 3, 5, 7, 0, 2, 4, 6  # for each of a word's codes, the nibble that has its sign


def expand(codes: Tensor, exponents: Tensor) -> Tensor:
    """In float32, from a checkpoint's own form: uint8 codes [..., K / 2] and uint8 exponents [..., K / 32].

    The low nibble is the even column, and a nibble's high bit is its sign.
    """
    values = torch.tensor([*MAGNITUDES, *(-each for each in MAGNITUDES)], device=codes.device)
    pairs = torch.cartesian_prod(values, values).flip(1).index_select(0, codes.flatten().int())
    scales = torch.exp2(exponents.clamp(max=254).float() - 127)  # zeros stay zeros, whatever their exponent
    return pairs.view(*exponents.shape, GROUP).mul_(scales[..., None]).flatten(-2)


def pack(codes: Tensor, exponents: Tensor) -> tuple[Tensor, Tensor]:
    """A checkpoint's form, as a `Matrix` holds it: uint8 [N, K / 2] and int32 [N, K / 128].

    Exact, unless a group's exponent is more than `SPAN` below its row's largest. Such a group is rounded to codes at
    that distance. Groups of zeros do not count. For a stack of experts, pack all their rows together.
    """
    n, k = len(codes), 2 * codes.shape[1]
    if n % 128 or k % 128 or exponents.shape != (n, k // GROUP):
        raise ValueError(
            f"FP4 needs sides that are multiples of 128 and an exponent for each {GROUP} codes, "
            f"not {n} x {k} with {tuple(exponents.shape)}"
        )
    if not codes.dtype == exponents.dtype == torch.uint8:
        raise ValueError(f"FP4 codes and exponents must be viewed as uint8, not {codes.dtype} and {exponents.dtype}")
    values, scales = codes.new_empty(codes.shape), codes.new_empty(n, k // 128, dtype=torch.int32)
    if codes.is_meta:
        return values, scales
    rows = max(1, CHUNK // (64 * k)) * 128
    for first in range(0, n, rows):
        part = slice(first, first + rows)
        rounded, offsets, least = _narrow_span(codes[part], exponents[part])
        words = rounded.view(torch.int16).view(-1, 2, k // 128, 4, 2, 4).permute(0, 2, 1, 5, 3, 4).flatten()
        values[part] = _move_signs(words.view(torch.int32), SIGNS).view(torch.uint8).view(-1, k // 2)
        offsets, field = offsets.view(-1, k // 128, 4), least + BIAS
        offsets[..., 2] |= field << 4
        offsets[..., 3] |= field & 0xF0
        scales[part] = offsets.view(torch.int32).view(-1, 128, k // 128).mT.reshape(-1, k // 128)
    return values, scales


def unpack(values: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Codes and exponents in the checkpoint's form. Leading dimensions count experts."""
    steps = scales.shape[-1]
    words = _move_signs(values.view(torch.int32), tuple(map(SIGNS.index, range(8))))
    codes = words.view(torch.int16).view(-1, steps, 2, 4, 4, 2).permute(0, 2, 1, 4, 5, 3).flatten().view(torch.uint8)
    offsets = scales.view(-1, steps, 128).mT.flatten().view(torch.uint8).view(-1, 4)
    least = (offsets[:, 3:] & 0xF0 | offsets[:, 2:3] >> 4) - BIAS
    return codes.view(values.shape), (least + (offsets & 15)).view(*scales.shape[:-1], -1)


def _narrow_span(codes: Tensor, exponents: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, exponents from 0 to `SPAN`, and what each row adds to those [N, 1], all uint8."""
    groups = codes.clone(memory_format=torch.contiguous_format).view(*exponents.shape, GROUP // 2)
    live = (groups & 0x77).amax(-1) > 0
    least = (exponents * live).amax(1, keepdim=True).clamp(min=SPAN) - SPAN
    offsets = (exponents.int() - least) * live
    small = offsets < 0
    if small.any():
        magnitudes = torch.tensor(MAGNITUDES, device=codes.device)
        halved = magnitudes / 2 ** torch.arange(6, device=codes.device)[:, None]  # five halvings leave only zeros
        nearest = (halved[..., None] - magnitudes).abs().argmin(-1).to(torch.uint8)
        old, times = groups[small].int(), (-offsets[small]).clamp(max=5)[:, None]
        groups[small] = nearest[times, old & 7] | nearest[times, old >> 4 & 7] << 4 | groups[small] & 0x88
    return groups, offsets.clamp(min=0).to(torch.uint8).contiguous(), least


def _move_signs(words: Tensor, targets: tuple[int, ...]) -> Tensor:
    """Moves the high bit of each int32's ith nibble to nibble `targets[i]`."""
    moved = words & 0x77777777
    for source, target in enumerate(targets):
        moved |= (words >> 4 * source + 3).bitwise_and_(1).bitwise_left_shift_(4 * target + 3)
    return moved
