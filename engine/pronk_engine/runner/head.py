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
from pronk_kernels.sampling.accept import UNREACHED

SCORED_ROWS = 256  # prompt tokens whose logits are held at once


class Head:
    """Runs outside the graphs, on just the rows that need logits. The forward pass hides its few launches."""

    def __init__(self, vocabulary: Vocabulary, slots: int, device: torch.device, drafts: int = 0) -> None:
        self.vocabulary, self.device = vocabulary, device
        self.sampler = Sampler(slots, vocabulary.size, device, vocabulary.group, drafts)
        self.sampling = [SamplingParams()] * slots

    def admit(self, admission: Admission) -> None:
        self.sampler.admit(admission)
        self.sampling[admission.slot] = admission.sampling

    def __call__(self, hidden: Tensor, chunks: Sequence[Chunk], masks: Masks | None = None) -> Callable[[], StepResult]:
        """Queues the work and its copies to the host. The returned function waits for them."""
        ends = list(accumulate(chunk.count for chunk in chunks))
        # A row of logits for each chunk that samples, and one after each of its drafts.
        drawn = [(i, depth) for i, chunk in enumerate(chunks) if chunk.sample for depth in range(1 + chunk.drafts)]
        sampling = [self.sampling[chunks[index].slot] for index, _ in drawn]
        tops = [params.logprobs for params in sampling]
        tokens, reported = torch.empty(0), None
        if drawn:
            columns = [
                (ends[i] - 1 - (c := chunks[i]).drafts + depth, c.slot, c.start + c.count - c.drafts + depth, depth)
                for i, depth in drawn
            ]
            rows, slots, positions, depths = upload(list(zip(*columns, strict=True)), self.device)
            logits = self.vocabulary.logits(hidden.index_select(0, rows))
            allowed, reports = logits, any(top is not None for top in tops)
            if masks:
                allowed = logits.clone() if reports else logits  # log-probabilities are the model's own
                masked = {row: masks[i][depth] for row, (i, depth) in enumerate(drawn) if depth < len(masks.get(i, ()))}
                _forbid(allowed, masked, self.vocabulary.first)
            tokens = self.sampler.sample(allowed, slots, positions, depths, sampling)
            if reports:
                reported = _report(self.vocabulary.gather(logits), tokens, max(top or 0 for top in tops))
            tokens = tokens.to("cpu", non_blocking=True)
        scores = {
            index: self._score(hidden[end - chunk.count :], chunk)
            for index, (chunk, end) in enumerate(zip(chunks, ends, strict=True))
            if chunk.scored
        }
        modelled_seconds = self.vocabulary.group.modelled_seconds
        finish = mark(self.device)

        def wait() -> StepResult:
            finish()
            scored = {index: [entry for part in parts for entry in part()] for index, parts in scores.items()}
            result, entries = StepResult({}, {}, scored, modelled_seconds), reported() if reported else []
            for row, ((index, _), token, top) in enumerate(zip(drawn, tokens.tolist(), tops, strict=True)):
                if token != UNREACHED.value:
                    result.tokens.setdefault(index, []).append(token)
                    if top is not None:
                        entry = Logprobs(entries[row].logprob, entries[row].top[:top])
                        result.logprobs.setdefault(index, []).append(entry)
            return result

        return wait

    def _score(self, hidden: Tensor, chunk: Chunk) -> list[Callable[[], list[Logprobs]]]:
        targets, top = upload(chunk.scored, self.device), self.sampling[chunk.slot].prompt_logprobs or 0
        parts = zip(hidden[: len(targets)].split(SCORED_ROWS), targets.split(SCORED_ROWS), strict=True)
        return [_report(self.vocabulary.gather(self.vocabulary.logits(rows)), tokens, top) for rows, tokens in parts]


def mark(device: torch.device) -> Callable[[], None]:
    """Returns a function that waits, in any thread, for what has been queued on the device by now."""
    done = torch.cuda.current_stream().record_event() if device.type == "cuda" else None

    def wait() -> None:
        if done is not None:
            # A new thread starts on GPU 0, and waiting there would open a context on another rank's card.
            torch.cuda.set_device(device)
            done.synchronize()

    return wait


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
