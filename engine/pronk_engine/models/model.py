"""What the runner needs of a model."""

from collections.abc import Callable
from typing import Any, ClassVar, Protocol

from torch import Tensor

from pronk_engine.cache import Cache
from pronk_engine.errors import StartupError
from pronk_engine.layers.vocabulary import Vocabulary
from pronk_engine.parallel.share import Share
from pronk_engine.weights.reader import Weights
from pronk_kernels.collectives.reduce import Exchange
from pronk_kernels.layout import Layout
from pronk_kernels.mhc import Normed

Sublayer = Callable[[Normed, Layout, Share], Tensor]  # from the share's tokens, to the same


class Drafting(Protocol):
    """A draft layer."""

    vocabulary: Vocabulary
    width: int  # of the model's output

    def __call__(
        self, hidden: Tensor, tokens: Tensor, layout: Layout, count: int, draw: Callable[[Tensor, int], Tensor]
    ) -> None:
        """Caches one position of each sequence, and guesses `count` tokens after its own, by `draw(logits, depth)`."""


class Model(Protocol):
    FP8: ClassVar[str]  # matches the tensors that an FP8 release quantises; only dummy weights need to be told
    ASSUMED: ClassVar[dict[str, object]]  # by dotted path: keys that transformers drops, and the one value served
    skipped: str  # matches the stored tensors that are left unread on purpose
    vocabulary: Vocabulary
    sublayers: list[Sublayer]

    @property
    def draft(self) -> Drafting | None:
        """If it has one, and the cache has room for drafts."""

    def __init__(self, config: Any, weights: Weights, cache: Cache) -> None:
        """Reads this rank's weights, and declares what it caches. `config` is transformers' text config."""

    def __call__(self, tokens: Tensor, layout: Layout) -> Tensor:
        """[tokens] ids to the [tokens, hidden] states that the head takes. Only the `wanted` need be right.

        With a draft layer all must be, and it caches each position but each sequence's last. What else that layer needs
        follows in further columns.
        """

    def try_boundary(self, y: Tensor, exchange: Exchange | None) -> Tensor:
        """Runs what follows a sublayer on an empty residual, and returns that as [tokens, any width]."""


def require(config: Any, **allowed: tuple[object, ...]) -> None:
    """Refuses a config that asks for a variant which the model does not implement."""
    for key, values in allowed.items():
        if (value := getattr(config, key, values[0])) not in values:
            supported = ", ".join(map(repr, values))
            raise StartupError(f"The config sets {key} to {value!r}, but Pronk supports only {supported}.")
