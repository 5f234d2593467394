"""One rank: its model, its cache, and the steps that run on them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from msgspec.structs import replace
from torch import Tensor

from pronk_engine.config import EngineConfig
from pronk_engine.errors import EngineError, StartupError
from pronk_engine.hub import OnProgress
from pronk_engine.models.release import Release
from pronk_engine.request import MAX_LOGPROBS, SamplingParams
from pronk_engine.runner.buckets import Bucket, eager_buckets, largest_shape
from pronk_engine.runner.capacity import cache_room, fit_capacity, wanted_capacity
from pronk_engine.runner.collectives import adopt_collectives
from pronk_engine.runner.device import GIB, claim_device
from pronk_engine.runner.drafter import Drafter
from pronk_engine.runner.forward import Forward
from pronk_engine.runner.head import SCORED_ROWS, Head
from pronk_engine.runner.loading import load_model
from pronk_engine.step import Admission, Capacity, Chunk, Masks, Step, StepResult

DRIVER_BYTES = GIB  # outside torch's allocator: compiled kernels, instantiated graphs and NCCL's buffers


class Runner:
    @torch.inference_mode()
    def __init__(self, config: EngineConfig, rank: int, rendezvous: str, progress: OnProgress) -> None:
        """Returns once the model is loaded, every kernel is compiled and every graph is captured."""
        progress("Checking the model", 0, 0)
        release = Release.find(config.model, config.revision, config.download_dir)
        device = claim_device(config, rank)
        wanted = wanted_capacity(config, release, device)
        self.model, self.cache, self.group, weight_bytes, self.notes = load_model(
            config, release, device, rank, rendezvous, progress
        )
        wanted = replace(wanted, drafts=self.cache.drafts)
        if device.is_gpu and config.tensor_parallel_size > 1:
            progress("Trying the custom collectives", 0, 0)
            with _room_for_a_batch():
                self.notes += adopt_collectives(config, self.model, largest_shape(wanted).tokens)
        self.head = Head(self.model.vocabulary, 1 + wanted.max_num_seqs, device.place, wanted.drafts)
        self._size(wanted)
        self.cache.allocate(pages=1, slots=1)
        room = self.group.minimum(cache_room(device, self._compile(progress) if device.is_gpu else weight_bytes))
        capacity = fit_capacity(wanted, config, self.cache, room)
        self.cache.allocate(1 + capacity.pages, 1 + capacity.max_num_seqs + capacity.snapshots)
        self._size(capacity)
        sizes = {shape.tokens for shape, _ in self.forward.buckets if shape.tiles}
        self.capacity = replace(capacity, step_sizes=tuple(sorted(sizes)))
        if device.is_gpu:
            if not config.enforce_eager:
                for done, bucket in enumerate(sorted(self.forward.buckets, reverse=True)):
                    progress("Capturing graphs", done, len(self.forward.buckets))
                    self.forward.capture(bucket)
                if self.drafter:
                    self.drafter.capture()
            # A capture empties torch's allocator. Refill it, or the first long prompt would wait for that.
            self._rehearse(Bucket(largest_shape(capacity)))

    @torch.inference_mode()
    def launch(self, step: Step, masks: Callable[[], Masks] = dict) -> Callable[[], StepResult]:
        """Queues a step on the device. The returned function waits for its result, and may run in another thread.

        A `masked` step waits for its `masks` once the forward pass is under way.
        """
        self.group.modelled_seconds = 0.0
        for admission in step.admissions:
            self.cache.restore(admission.slot, admission.snapshot)
            self.forward.clear(admission.slot)
        for slot, snapshot in step.saves:
            self.cache.restore(snapshot, slot)
        hidden = self.forward(step.chunks)
        for admission in step.admissions:  # only now, when the device has work to hide these copies behind
            self.head.admit(admission)
        return self._finish(hidden, step.chunks, masks() if step.masked else None, step.drafts)

    def _size(self, capacity: Capacity) -> None:
        self.forward = Forward(self.model, self.group, capacity, self.head.sampler.state.tokens)
        self.drafter = self.model.draft and Drafter(self.model.draft, self.forward, self.head.sampler)

    def _finish(
        self, hidden: Tensor, chunks: Sequence[Chunk], masks: Masks | None, drafts: int
    ) -> Callable[[], StepResult]:
        left = {custom.name: custom.patience.to("cpu", non_blocking=True) for custom in self.group.customs}
        wait = partial(_checked, self.head(hidden, chunks, masks), left)
        if not self.drafter:
            return wait
        # The result does not wait for this, so the next step is planned meanwhile. Only masks need to see the drafts.
        self.drafter(hidden, chunks, drafts)
        read = self.drafter.read(chunks, drafts) if masks is not None and drafts else dict
        seconds = self.group.modelled_seconds
        return lambda: replace(wait(), drafts=read(), modelled_link_seconds=seconds)

    def _compile(self, progress: OnProgress) -> int:
        """Runs every kind of batch once. Returns the bytes that the rank needs for all but its cache."""
        capacity = self.forward.capacity
        buckets = [*self.forward.buckets, *eager_buckets(capacity)]
        with _room_for_a_batch():
            for done, bucket in enumerate(buckets):
                progress("Compiling kernels", done, len(buckets))
                self._rehearse(bucket)
            # Graphs keep their activations in a pool of their own, beside those of the largest batch.
            working = self._peak(max(self.forward.buckets)) + self._peak(Bucket(largest_shape(capacity)))
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved() + self.group.symmetric_bytes + working + DRIVER_BYTES

    def _peak(self, bucket: Bucket) -> int:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_reserved()
        self._rehearse(bucket)
        return torch.cuda.max_memory_reserved() - before

    def _rehearse(self, bucket: Bucket) -> None:
        """Runs a batch of padding, and the most that the head can be asked to do for it, all in slot 0."""
        sampling = SamplingParams(
            seed=0, top_k=1, top_p=0.5, logit_bias={0: 1.0}, logprobs=MAX_LOGPROBS, prompt_logprobs=0
        )
        self.head.admit(Admission(0, sampling, 1, [], 0))
        drafts = self.forward.capacity.drafts
        count = min(1 + drafts, bucket.shape.tokens // bucket.shape.seqs)
        chunks = [Chunk(0, 0, count, [], [], sample=True, drafts=count - 1) for _ in range(bucket.shape.seqs)]
        chunks[0].scored = [0] * min(bucket.shape.tokens, SCORED_ROWS)
        masks = {0: [b"\xff\xff\xff\xff" * -(-self.forward.capacity.vocab_size // 32)]}
        self._finish(self.forward.rehearse(bucket), chunks, masks, drafts)()


@contextmanager
def _room_for_a_batch() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise StartupError(
            "The weights leave no room for a batch. Lower --max-num-batched-tokens, or use more GPUs."
        ) from error


def _checked(wait: Callable[[], StepResult], patience: dict[str, Tensor]) -> StepResult:
    result = wait()
    for name, left in patience.items():
        if not left:
            raise EngineError(f"{name} gave up waiting for another rank.")
    return result
