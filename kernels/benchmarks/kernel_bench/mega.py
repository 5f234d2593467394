"""MegaMoE on the first of several ranks, beside the peers' layers on the rows that it receives.

No link is crossed. The other ranks' mailboxes lie in this GPU's memory, and those ranks have always published and
finished already. Ours quantises its tokens, dispatches, sends and sums as it would among them. A peer is handed a bf16
row for each pair, which it quantises and sorts; --profile shows its products apart from that.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from kernel_bench import moe, tilings
from kernel_bench.case import Benchmark, Case, Contender, Work
from kernel_bench.inputs import DEVICE, count_calls, randn, rotate
from pronk_kernels.activation import Swiglu
from pronk_kernels.collectives.peers import Peers
from pronk_kernels.gemm.fp8 import Matrix
from pronk_kernels.moe.mega import Mailbox, mega_experts
from pronk_kernels.moe.mega.mailbox import publish
from pronk_kernels.moe.routing import Routes

AHEAD = 2**30  # calls, which the other ranks seem to have made
PATIENCE = 2 * 10**9


class Scene(NamedTuple):
    """All ranks, before one call."""

    x: Tensor  # [ranks, tokens, hidden]
    routes: Routes  # [ranks, tokens, choices]
    received: Tensor  # as `routes`: whether the pair is for the first rank
    mailboxes: list[Mailbox]

    @classmethod
    def draw(cls, tokens: int, hidden: int, experts: int, top_k: int, ranks: int) -> "Scene":
        while not ((chosen := moe.uniform(ranks * tokens, ranks * experts, top_k)) < experts).any():
            pass
        chosen = chosen.int().view(ranks, tokens, top_k)
        x, weights = randn(ranks, tokens, hidden), torch.randn(chosen.shape, device=DEVICE).mul_(0.5).softmax(2)
        buffers: list[Tensor] = []

        def connect(rank: int, size: int) -> Peers:
            buffers.extend(torch.zeros(size, dtype=torch.uint8, device=DEVICE) for _ in range(ranks - len(buffers)))
            return Peers(buffers, rank, torch.tensor([PATIENCE], device=DEVICE))

        boxes = [Mailbox.open(partial(connect, rank), ranks, experts, tokens, top_k, hidden) for rank in range(ranks)]
        for rank, box in list(enumerate(boxes))[1:]:
            publish(x[rank].clone(), Routes(chosen[rank].clone(), weights[rank].clone()), box, False, box.call[:0])
            boxes[0].counts[rank] = box.listed[0, :, 0]
        boxes[0].published[1:] = boxes[0].finished[1:] = AHEAD
        boxes[0].results.normal_(std=0.1)
        return cls(x, Routes(chosen, weights), chosen < experts, boxes)

    def rows(self) -> tuple[Tensor, Routes]:
        """What a peer's dispatch would hand its layer."""
        ranks, tokens, _ = self.received.nonzero().T
        return self.x[ranks, tokens], Routes(*(part[self.received][:, None] for part in self.routes))

    def spoil(self) -> None:
        for box, received in zip(self.mailboxes, self.received, strict=True):
            box.results[received] = torch.nan

    def collect(self, summed: Tensor) -> Tensor:
        """The results for `rows`. Those of the first rank's own tokens also get any error of their sum."""
        first, *others = (box.results for box in self.mailboxes)
        first = first + (summed - first.float().sum(1))[:, None]
        return torch.cat(
            [each[received].float() for each, received in zip([first, *others], self.received, strict=True)]
        )


def ours(_: Tensor, __: Routes, gate_up: Matrix, down: Matrix, scene: Scene) -> Tensor:
    x, routes = scene.x[0], Routes(*(part[0] for part in scene.routes))
    return mega_experts(x, routes, gate_up, down, Swiglu(), scene.mailboxes[0], len(x), shared=False)


def build(tokens: int, most_calls: int, hidden: int, width: int, experts: int, top_k: int, ranks: int) -> Case:
    """Inputs are (the rows received, their routes, gate_up, down, scene). Each call of a graph has a scene."""

    def weight_bytes() -> float:
        return (
            sum(len(each.routes.experts[each.received].unique()) for each in scenes) / len(scenes) * 3 * hidden * width
        )

    def work() -> Work:
        rows = sum(int(each.received.sum()) for each in scenes) / len(scenes)
        return Work(6 * rows * hidden * width, weight_bytes() + 3 * rows * hidden, "fp8")

    def restore() -> None:
        for scene in scenes:
            scene.spoil()

    def alone(layer: Contender) -> Contender:
        return lambda *inputs: layer(*inputs[:-1])

    weights = moe.layer_weights("fp8", hidden, width, experts)
    torch.manual_seed(1)
    scenes = [Scene.draw(tokens, hidden, experts, top_k, ranks)]
    scenes += [Scene.draw(tokens, hidden, experts, top_k, ranks) for _ in range(count_calls(work(), most_calls) - 1)]
    gate_ups, downs = (rotate(weight, len(scenes), weight_bytes()) for weight in weights)
    return Case(
        inputs=[(*scene.rows(), *own, scene) for scene, *own in zip(scenes, gate_ups, downs, strict=True)],
        ours=ours,
        peers={name: alone(moe.VllmLayer(kind)) for name, kind in moe.VLLM_EXPERTS.items()},
        reference=alone(partial(moe.reference, Swiglu())),
        tolerance=0.06,
        work=work(),
        tilings=tilings.of_mega(ours),
        restore=restore,
        collect=lambda summed, *inputs: inputs[-1].collect(summed),
    )


def validate(hidden: int, width: int, experts: int, top_k: int, ranks: int) -> None:
    moe.validate(hidden, width, experts * ranks, top_k)
    if hidden % 256 or ranks > 32:
        raise ValueError(f"MegaMoE takes --hidden in multiples of 256 and up to 32 --ranks, not {hidden} and {ranks}")


TOKENS = (1, 4, 16, 64, 256, 1024, 8192)
BENCHMARKS = tuple(
    Benchmark(f"mega-deepseek-{name}", build, shape | {"top_k": 6, "ranks": 8}, TOKENS, validate)
    for name, shape in (("flash", moe.FLASH), ("pro", moe.PRO))
)
