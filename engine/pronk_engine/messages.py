"""What the caller's process, its children and other nodes tell each other. Steps and their results are in `step.py`."""

from msgspec import Struct

from pronk_engine.config import EngineConfig, SchedulingPolicy
from pronk_engine.request import Output, SamplingParams
from pronk_engine.stats import Stats
from pronk_engine.step import Capacity

PULSE_SECONDS = 0.5
Note = tuple[int, str]  # a level and a line for the log


class _Message(Struct, frozen=True, array_like=True, tag=True):
    pass


class StartRank(_Message, frozen=True):
    config: EngineConfig
    rank: int
    rendezvous: str  # the path of a new file, or with several nodes the address of node 0


class StartScheduler(_Message, frozen=True):
    capacity: Capacity
    policy: SchedulingPolicy
    prefix_caching: bool
    seed: int | None
    backoff: bool = True


class Submit(_Message, frozen=True):
    request_id: int
    prompt: bytes  # the contents of an `array("I")`
    sampling: SamplingParams
    priority: int = 0
    deadline: float | None = None


class Abort(_Message, frozen=True):
    request_id: int


class UseTokenizer(_Message, frozen=True):
    text: str  # of a tokenizer.json
    eos_token_ids: tuple[int, ...]


class Progress(_Message, frozen=True):
    stage: str
    done: int
    total: int


class Ready(_Message, frozen=True):
    capacity: Capacity | None  # from rank 0 alone
    notes: list[Note] = []


class Report(_Message, frozen=True):
    outputs: list[Output]
    stats: Stats


class Pulse(_Message, frozen=True):
    """The scheduler runs, and is waiting for no step or has just had one's result. At most one in `PULSE_SECONDS`."""


class Stop(_Message, frozen=True):
    """A node's last word to another."""

    failure: str | None  # None if node 0 was closed in good order


class Failed(_Message, frozen=True):
    message: str
    traceback: str | None  # None for a StartupError, whose message is complete


Command = Submit | Abort | UseTokenizer
Event = Progress | Ready | Report | Pulse | Stop | Failed
