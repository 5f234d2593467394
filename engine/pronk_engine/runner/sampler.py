"""Keeps each slot's sampling parameters and token counts on the device, and draws with the other ranks."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from pronk_engine.parallel.group import Group
from pronk_engine.request import SamplingParams
from pronk_engine.step import Admission
from pronk_kernels.sampling.accept import accept
from pronk_kernels.sampling.heats import merge
from pronk_kernels.sampling.pick import pick
from pronk_kernels.sampling.race import race
from pronk_kernels.sampling.state import IN_PROMPT, IN_REPLY, STOPS, SamplingState
from pronk_kernels.sampling.top_k import top_k_floors
from pronk_kernels.sampling.top_p import Nucleus, weigh


class Sampler:
    """Draws tokens for slots 0 to `slots` - 1, never waiting for the device. A slot is greedy until it is admitted."""

    def __init__(self, slots: int, vocab_size: int, device: torch.device | str, group: Group, drafts: int = 0) -> None:
        self.vocab_size, self.group = vocab_size, group
        self.device = torch.device(device)
        self.state = SamplingState(
            floats=torch.zeros(slots, 6, dtype=torch.float32, device=device),
            integers=torch.zeros(slots, 4, dtype=torch.int64, device=device),
            bias=torch.empty(slots, vocab_size, dtype=torch.float32, device=device),
            marks=torch.empty(slots, vocab_size, dtype=torch.int32, device=device),
            tokens=torch.zeros(slots, 1 + drafts, dtype=torch.int32, device=device),
            accepted=torch.zeros(slots, dtype=torch.int32, device=device),
        )
        self._no_floors = torch.full((slots,), -torch.inf, device=device)

    def admit(self, admission: Admission) -> None:
        """Gives a slot to a request. The ids in its history and its `logit_bias` must be in the vocabulary."""
        slot, params = admission.slot, admission.sampling
        assert params.seed is not None
        adjusted = bool(params.penalises or params.logit_bias or (params.min_tokens and params.stop_token_ids))
        floats = (
            params.temperature and _bounded(params.temperature),
            params.min_p,
            params.top_p,
            _bounded(params.repetition_penalty),
            params.frequency_penalty,
            params.presence_penalty,
        )
        first_stop = admission.prompt_length + params.min_tokens
        integers = params.seed, self._top_k(params), adjusted, first_stop
        self.state.floats[slot].copy_(self._staged(floats, torch.float32), non_blocking=True)
        self.state.integers[slot].copy_(self._staged(integers, torch.int64), non_blocking=True)
        if adjusted:
            self._fill(self.state.bias[slot], params.logit_bias)
            self._fill(self.state.marks[slot], self._marks(admission))

    def sample(
        self, logits: Tensor, slots: Tensor, positions: Tensor, depths: Tensor, sampling: Sequence[SamplingParams]
    ) -> Tensor:
        """Draws the token at each position, and remembers it. Returns [rows], int32, with -1 where none can be drawn.

        logits: [rows, width], float32, with any row stride; left unchanged. They are this rank's equal share of the
        vocabulary, padded at its end. slots, positions: [rows], int32. sampling: what those slots were admitted with.
        depths: [rows], int32. A slot's row is followed by one for after each of its drafts, counting up from 0. Those
        after a draft that was not drawn give `UNREACHED`.
        """
        most = max(self._top_k(params) if params.temperature else 0 for params in sampling)
        top_p = any(params.temperature and params.top_p < 1 for params in sampling)
        tokens = self._draw(logits, slots, positions, depths, most, top_p)
        accept(tokens, self.state, slots, depths)
        return tokens

    def propose(self, logits: Tensor, slots: Tensor, positions: Tensor, depths: Tensor, draft: int) -> Tensor:
        """Draws each slot's `draft`th draft, with the noise that will check it: equal logits give an equal token.

        The launches are the same for any requests, so that a graph can hold them. That leaves out top-k.
        """
        return self._draw(logits, slots, positions, depths, 0, True, draft)

    def _draw(
        self, logits: Tensor, slots: Tensor, positions: Tensor, depths: Tensor, top_k: int, top_p: bool, draft: int = 0
    ) -> Tensor:
        state, shared = self.state, self.group.size > 1
        scores, heats = race(logits, state, slots, positions, depths, self.group.rank * logits.shape[1])
        if shared:
            heats = self._gather(merge(heats, state, slots, positions))
        floors, nucleus = self._no_floors[: len(slots)] if draft else None, None
        if top_k:
            sent = min(top_k + -top_k % 16, scores.shape[1])  # another alignment would compile another kernel
            floors = top_k_floors(
                self._gather(scores.topk(sent, sorted=False).values) if shared else scores, state, slots
            )
        if top_p:
            final = merge(heats, state, slots, positions)
            masses = weigh(scores, final, state, slots, floors)
            # Gathered and not reduced, so that every rank adds the same numbers in the same order.
            nucleus = Nucleus(final, self._gather(masses.sum(1, keepdim=True)) if shared else masses)
        return pick(heats, state, slots, positions, floors, nucleus, draft)

    def _gather(self, x: Tensor) -> Tensor:
        """Every rank's `x`, joined along its second dimension."""
        return self.group.all_gather(x.flatten(1)).contiguous().view(len(x), -1, *x.shape[2:])

    def _top_k(self, params: SamplingParams) -> int:
        return params.top_k if 0 < params.top_k < self.vocab_size else 0

    def _marks(self, admission: Admission) -> Counter[int]:
        prompt, reply = admission.history[: admission.prompt_length], admission.history[admission.prompt_length :]
        marks = Counter(dict.fromkeys(prompt, IN_PROMPT.value))
        marks.update(
            {token: STOPS.value for token in admission.sampling.stop_token_ids if 0 <= token < self.vocab_size}
        )
        marks.update({token: count * IN_REPLY.value for token, count in Counter(reply).items()})
        return marks

    def _fill(self, row: Tensor, entries: dict[int, float] | dict[int, int]) -> None:
        """Sets the given entries of a row, and zeroes the rest."""
        row.zero_()
        if entries:
            tokens = self._staged(list(entries), torch.int64).to(self.device, non_blocking=True)
            values = self._staged(list(entries.values()), row.dtype).to(self.device, non_blocking=True)
            row.index_copy_(0, tokens, values)

    def _staged(self, values: Sequence[float], dtype: torch.dtype) -> Tensor:
        """A host tensor that a GPU can copy in its own time. Torch does not reuse pinned memory until it has."""
        return torch.tensor(values, dtype=dtype, pin_memory=self.device.type == "cuda")


def _bounded(factor: float) -> float:
    """The nearest factor that a logit can be multiplied or divided by in float32."""
    return min(max(factor, 1e-30), 1e30)
