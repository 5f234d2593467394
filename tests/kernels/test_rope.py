import pytest
import torch
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from pronk_kernels.rope import rope
from tests.kernels.cases import DEVICE, error, randn, real


def make_case(tokens, dim):
    angles = torch.outer(torch.arange(500.0), 1e4 ** -torch.linspace(0, 1, dim // 2)).to(DEVICE)
    return torch.cat([angles.cos(), angles.sin()], 1), torch.randint(500, (tokens,), dtype=torch.int32, device=DEVICE)


@pytest.mark.parametrize(
    ("tokens", "heads", "dim"),
    [(1, 2, 8), (3, 12, 64), (2, 19, 80), real(1, 40, 128), real(333, 12, 64), real(4097, 40, 128), real(9, 5, 256)],
)
def test_kernel_rotates_its_heads_and_no_others(tokens, heads, dim):
    table, positions = make_case(tokens, dim)
    got = randn(tokens, heads + 3, dim)
    want = got.clone()

    rope.kernel(got[:, :heads], table, positions)
    rope.reference(want[:, :heads], table, positions)

    assert error(got, want) < 2e-3
    assert torch.equal(got[:, heads:], want[:, heads:])


def test_reference_matches_transformers():
    table, positions = make_case(7, 32)
    x = randn(7, 5, 32, dtype=torch.float32)
    cos, sin = (half.repeat(1, 2) for half in table[positions].chunk(2, 1))
    want, _ = apply_rotary_pos_emb(x, x, cos, sin)

    rope.reference(x, table, positions)

    assert error(x, want) < 1e-6
