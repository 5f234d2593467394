import pytest
import torch
import torch.nn.functional as F

from pronk_kernels.drafting import join_normed, skip_accepted
from pronk_kernels.layout import Span
from pronk_kernels.sampling.state import SamplingState
from tests.kernels.cases import DEVICE, error, make_layout, randn, real

BOTH = pytest.mark.parametrize("side", ["kernel", "reference"])


def integers(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


@BOTH
def test_sequences_that_sampled_move_on_by_their_accepted_drafts(side):
    want, _ = make_layout([Span(2, 129, 1), Span(1, 7, 1), Span(3, 40, 1)], padding=1)
    layout, _ = make_layout([Span(2, 127, 1), Span(1, 7, 1), Span(3, 40, 1)], padding=1)
    layout = type(layout)(**vars(layout) | {"page_table": want.page_table})
    state = SamplingState(*[None] * 4, integers([[9, 0], [11, 0], [12, 0], [13, 0]]), integers([3, 0, 2, 3]))
    hidden, out, tokens = randn(20, 72), randn(4, 72), integers([-1, -1, 77, 0])

    getattr(skip_accepted, side)(hidden, integers([0, 4, 19, 0]), tokens, state, layout, out)

    assert tokens.tolist() == [12, 11, 77, 0] and torch.equal(out, hidden[[2, 4, 19, 0]])
    assert torch.equal(layout.positions, want.positions) and torch.equal(layout.lengths, want.lengths)
    assert torch.equal(layout.rows[:2], want.rows[:2])


@BOTH
@pytest.mark.parametrize(("rows", "width"), [(3, 72), real(333, 4096)])
def test_join_normed(side, rows, width):
    hidden, embedding, gains = randn(rows, width), randn(50, width, std=0.01), randn(2 * width)
    tokens = torch.randint(50, (rows,), dtype=torch.int32, device=DEVICE)
    want = torch.cat([F.rms_norm(x.double(), [width], eps=1e-5) for x in (embedding[tokens], hidden)], 1) * gains

    assert error(getattr(join_normed, side)(hidden, tokens, embedding, gains, 1e-5), want) < 3e-3
