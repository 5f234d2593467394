"""Expert parallelism: which rank holds an expert, and so computes the tokens that choose it."""

import torch
from torch import Tensor

from pronk_engine.parallel.group import Group


class Placement:
    """A rank holds a run of the routed experts. All hold the shared one, and take its tokens in turn.

    Every rank sees every token, so the sum over ranks that ends a layer also combines its experts.
    """

    def __init__(self, group: Group, routed: int, shared: bool, device: torch.device) -> None:
        run = group.share(routed, "routed experts")
        self.held = [*run, routed] if shared else list(run)  # by their numbers in the model
        self._turns = slice(group.rank, None, group.size) if shared else None
        places = [expert - run.start if expert in run else -1 for expert in range(routed)]
        # One more, which both the shared expert and padding's -1 index.
        self._places = torch.tensor([*places, -1], dtype=torch.int32, device=device)

    def own(self, chosen: Tensor) -> Tensor:
        """The model's experts, [tokens, choices], as places in `held`. Another rank's work is -1, as padding is."""
        places = self._places[chosen]
        if self._turns is not None:
            places[self._turns, -1] = chosen[self._turns, -1].clamp(max=len(self.held) - 1)
        return places
