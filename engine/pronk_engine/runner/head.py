"""From a step's hidden states to its result: next tokens and log-probabilities."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from pronk_engine.layers.vocabulary import Vocabulary
from pronk_engine.request import Logprobs, SamplingParams
from pronk_engine.runner.forward import upload
from pronk_engine.runner.sampler import Sampler
from pronk_engine.step import Admission, Chunk, Masks, StepResult
from pronk_kernels.logprobs import logprobs

SCORED_ROWS = 256  # prompt tokens whose logits are held at once


class Head:
    """Runs outside the graphs, on just the rows that need logits. The forward pass hides its few launches."""

    def __init__(self, vocabulary: Vocabulary, slots: int, device: torch.device) -> None:
        self.vocabulary, self.device = vocabulary, device
        self.sampler = Sampler(slots, vocabulary.size, device, vocabulary.group)
        self.sampling = [SamplingParams()] * slots

    def admit(self, admission: Admission) -> None:
        self.sampler.admit(admission)
        self.sampling[admission.slot] = admission.sampling

    def __call__(self, hidden: Tensor, chunks: Sequence[Chunk], masks: Masks | None = None) -> Callable[[], StepResult]:
        """Queues the work and its copies to the host. The returned function waits for them."""
        ends = list(accumulate(chunk.count for chunk in chunks))
        drawn = [index for index, chunk in enumerate(chunks) if chunk.sample]
        sampling = [self.sampling[chunks[index].slot] for index in drawn]
        tops = [params.logprobs for params in sampling]
        tokens, reported = torch.empty(0), None
        if drawn:
            columns = [(ends[i] - 1, chunks[i].slot, chunks[i].start + chunks[i].count) for i in drawn]
            rows, slots, positions = upload(list(zip(*columns, strict=True)), self.device)
            logits = self.vocabulary.logits(hidden.index_select(0, rows))
            allowed, reports = logits, any(top is not None for top in tops)
            if masks:
                allowed = logits.clone() if reports else logits  # log-probabilities are the model's own
                masked = {row: masks[index][0] for row, index in enumerate(drawn) if index in masks}
                _forbid(allowed, masked, self.vocabulary.first)
            tokens = self.sampler.sample(allowed, slots, positions, sampling)
            if reports:
                reported = _report(self.vocabulary.gather(logits), tokens, max(top or 0 for top in tops))
            tokens = tokens.to("cpu", non_blocking=True)
        scores = {
            index: self._score(hidden[end - chunk.count :], chunk)
            for index, (chunk, end) in enumerate(zip(chunks, ends, strict=True))
            if chunk.scored
        }
        modelled_seconds = self.vocabulary.group.modelled_seconds
        done = torch.cuda.current_stream().record_event() if hidden.is_cuda else None

        def wait() -> StepResult:
            if done is not None:
                # A new thread starts on GPU 0, and waiting there would open a context on another rank's card.
                torch.cuda.set_device(self.device)
                done.synchronize()
            entries = zip(drawn, tops, reported(), strict=True) if reported else ()
            return StepResult(
                tokens=dict(zip(drawn, tokens[:, None].tolist(), strict=True)),
                logprobs={i: [Logprobs(each.logprob, each.top[:top])] for i, top, each in entries if top is not None},
                scores={index: [entry for part in parts for entry in part()] for index, parts in scores.items()},
                modelled_link_seconds=modelled_seconds,
            )

        return wait

    def _score(self, hidden: Tensor, chunk: Chunk) -> list[Callable[[], list[Logprobs]]]:
        targets, top = upload(chunk.scored, self.device), self.sampling[chunk.slot].prompt_logprobs or 0
        parts = zip(hidden[: len(targets)].split(SCORED_ROWS), targets.split(SCORED_ROWS), strict=True)
        return [_report(self.vocabulary.gather(self.vocabulary.logits(rows)), tokens, top) for rows, tokens in parts]


def _forbid(logits: Tensor, masks: dict[int, bytes], first: int) -> None:
    """In each row that has a mask, sets to -inf the logits whose bits are clear. They start at token `first`."""
    (start, skipped), width = divmod(first, 8), logits.shape[1]
    size = 4 * -(-(skipped + width) // 32)
    own = bytearray().join(mask[start : start + size].ljust(size, b"\0") for mask in masks.values())
    rows = upload(list(masks), logits.device).long()
    words = upload(np.frombuffer(own, np.int32), logits.device).view(len(masks), -1, 1)
    bits = (words >> torch.arange(32, dtype=torch.int32, device=logits.device) & 1).flatten(1)
    forbidden = bits[:, skipped : skipped + width] == 0
    logits.index_copy_(0, rows, logits.index_select(0, rows).masked_fill_(forbidden, -torch.inf))


def _report(logits: Tensor, tokens: Tensor, top: int) -> Callable[[], list[Logprobs]]:
    """Starts on the rows' log-probabilities. Call the result once the device has finished."""
    parts = [part.to("cpu", non_blocking=True) for part in logprobs(logits, tokens, min(top, logits.shape[1]))]
    return lambda: [
        Logprobs(logprob, list(zip(ids, values, strict=True)))
        for logprob, ids, values in zip(*(part.tolist() for part in parts), strict=True)
    ]
