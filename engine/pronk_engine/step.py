"""What the scheduler and the ranks tell each other. None of it is a tensor."""

from collections.abc import Sequence

from msgspec import Struct

from pronk_engine.request import Logprobs, SamplingParams


class Capacity(Struct, frozen=True, kw_only=True):
    """The limits that the ranks settled on at start-up, and what the scheduler must know of the model.

    Page 0 and slot 0 take the padding. Pages 1 to `pages` and slots 1 to `max_num_seqs` are for requests,
    and the next `snapshots` slots hold snapshots.
    """

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    page_size: int
    pages: int
    stateful: bool  # the model keeps slot state, so a prefix hit needs a snapshot
    snapshots: int
    steps_in_flight: int  # 2 where the device runs beside the host, so that planning overlaps a step
    vocab_size: int
    eos_token_ids: tuple[int, ...]
    max_step_ms: int = 100
    step_timeout: int = 120  # in seconds
    step_sizes: tuple[int, ...] = ()  # a step with a prompt in it is padded to the next of these token counts, if any
    device: str = ""  # for the log, such as "cuda in bfloat16"
    # The most tokens drafted for a request at a time. If there are any, a page also depends on the token after it.
    drafts: int = 0


class Admission(Struct, frozen=True, array_like=True):
    """A request takes a slot, for the first time or after a preemption."""

    slot: int
    sampling: SamplingParams  # with a seed in [0, 2**63), and every token that stops it in `stop_token_ids`
    prompt_length: int
    history: list[int]  # the prompt and the reply so far if `sampling.penalises`; otherwise empty
    snapshot: int  # the slot to copy its state from, or 0 to start from nothing


class Chunk(Struct, array_like=True, gc=False):
    """One request's part of a step: the tokens at positions `start` to `start + count`."""

    slot: int
    start: int
    count: int
    tokens: Sequence[int]  # those before the drafts; empty for the slot's last sample, which the device holds
    new_pages: Sequence[int]  # appended to the slot's page table, which an admission empties
    sample: bool  # the chunk reaches the end of what is known, so draw the next token
    scored: Sequence[int] = ()  # for prompt log-probabilities: the token after each of the first positions
    snapshot_at: int = 0  # a page boundary in (start, start + count] whose state goes to `snapshot_slot`
    snapshot_slot: int = 0  # 0 for no snapshot
    # All tokens but the first are the first so many of the slot's drafts, which the device holds. Those that are not
    # drawn are taken back, and the slot's next chunk starts after the rest. A snapshot past those is void.
    drafts: int = 0
    following: int = 0  # if the model drafts and the chunk does not sample: the token after it


class Step(Struct, frozen=True, array_like=True):
    """One forward pass. Steps run in order; within one, admissions come first, then saves, then chunks."""

    admissions: list[Admission]
    chunks: list[Chunk]
    saves: list[tuple[int, int]] = []  # a slot, and the snapshot slot that its state is copied to
    masked: bool = False  # its `Masks` follow, once the step before it has given its tokens
    drafts: int = 0  # once it has sampled, each of its slots gets so many new drafts, in place of any old ones


# By index of chunk: a bit for each token that it may draw, lowest first. A mask follows for after each of its drafts,
# up to the first that its grammar forbids or that ends the reply.
Masks = dict[int, list[bytes]]


class StepResult(Struct, frozen=True, array_like=True):
    """What a step produced. Keys are indices into its chunks."""

    tokens: dict[int, list[int]]  # for each chunk that samples: the drafts that it drew, and one more token or -1
    logprobs: dict[int, list[Logprobs]]  # for those of them that asked
    scores: dict[int, list[Logprobs]]  # for each chunk with `scored` tokens
    modelled_link_seconds: float
    # The new drafts of each chunk that samples, if the step is masked. Any other's result does not wait for them.
    drafts: dict[int, list[int]] = {}
