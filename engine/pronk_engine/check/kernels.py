"""Runs a model's first layers on random weights twice: through the GPU's kernels, and their references on the CPU."""

import copy
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from msgspec import structs
from torch import Tensor

from pronk_engine.check.finding import Finding
from pronk_engine.check.machine import claim_devices
from pronk_engine.config import EngineConfig, model_ranks
from pronk_engine.models.model import Sublayer
from pronk_engine.models.release import Release
from pronk_engine.parallel.group import Group
from pronk_engine.parallel.share import Share
from pronk_engine.runner.device import Device
from pronk_engine.runner.loading import materials
from pronk_engine.weights.dummy import Dummy
from pronk_engine.weights.reader import Tally
from pronk_engine.weights.source import Header, Piece
from pronk_kernels.layout import Layout, Shape, Span, pack
from pronk_kernels.mhc import Normed

LAYERS = 4  # these hold each kind that a release has
VOCABULARY = 4096
EXPERTS = 8  # every token takes all, so that no rounding error can flip a choice
PROMPTS = (2560, 128)  # the first is longer than sparse attention's budget
# Of the rows' relative errors. FP8 activations give under 0.1, a flipped block of attention 0.4, and a fault 1.
MEDIAN_ERROR, TAIL_ERROR = 0.15, 0.7


def check_kernels(config: EngineConfig) -> list[Finding]:
    device = claim_devices(config)[-1]
    if not device.is_gpu:
        return [Finding("Not checked: the CPU runs the references themselves")]
    return compare(config, Release.find(config.model, config.revision, config.download_dir), device)


def compare(config: EngineConfig, release: Release, device: Device) -> list[Finding]:
    """The outputs of each kind of sublayer on `device`, at one rank's widths, beside the CPU's in float32."""
    config = structs.replace(config, num_speculative_tokens=0)
    release = _shortened(release, max(EXPERTS, model_ranks(config) if config.enable_expert_parallel else 0))
    run, findings = partial(_outputs, config, release, _Shared(release.dummy(), device.place)), []
    got, want = run(device), run(Device(torch.device("cpu"), torch.float32, 0))
    for name in sorted(want):
        rows = torch.cat(want[name])
        errors = (torch.cat(got[name]) - rows).norm(dim=1) / rows.norm(dim=1)
        median, tail = errors.quantile(torch.tensor([0.5, 0.99])).tolist()  # NaN if any row is
        text = f"{name}: a row's error is {median:.1%} at the median, and {tail:.1%} at the 99th percentile"
        findings.append(Finding(text, median <= MEDIAN_ERROR and tail <= TAIL_ERROR))
    return findings


def _shortened(release: Release, experts: int) -> Release:
    config = copy.copy(release.config)
    layers = config.num_hidden_layers
    sizes = {"num_hidden_layers": min(layers, LAYERS), "vocab_size": VOCABULARY}
    sizes |= dict.fromkeys(("n_routed_experts", "num_local_experts", "num_experts_per_tok"), experts)
    for name, value in vars(release.config).items():
        by_layer = isinstance(value, list) and len(value) == layers
        vars(config)[name] = value[:LAYERS] if by_layer else sizes.get(name, value)
    return replace(release, config=config)


class _Shared:
    """Dummy weights that are drawn on one device for all, since each kind has a generator of its own."""

    names = ()

    def __init__(self, dummy: Dummy, place: torch.device) -> None:
        self.dummy, self.place = dummy, place

    def header(self, piece: Piece) -> Header:
        return self.dummy.header(piece)

    def fill(self, parts: Iterable[tuple[Piece, Tensor]]) -> None:
        for piece, out in parts:
            dtype = torch.float32 if out.dtype == torch.bfloat16 else out.dtype
            self.dummy.fill([(piece, drawn := torch.empty_like(out, dtype=dtype, device=self.place))])
            out.copy_(drawn)


@torch.inference_mode()
def _outputs(config: EngineConfig, release: Release, source: _Shared, device: Device) -> dict[str, list[Tensor]]:
    group, page_size = Group(0, model_ranks(config)), device.page_size
    weights, cache = materials(config, source, group, device, device.place, Tally())
    model, outputs = release.architecture(release.config, weights, cache), defaultdict(list)
    # From here on it is alone. A simulated gather would give tokens each other's selections, which no kernel expects.
    group.size, group.token_rank = 1, 0

    def watched(sublayer: Sublayer, x: Normed, layout: Layout, share: Share) -> Tensor:
        y = sublayer(x, layout, share)
        outputs[f"{type(sublayer).__name__}, {'prefill' if layout.tiles else 'decode'}"].append(
            y.to("cpu", torch.float32, copy=True)
        )
        return y

    model.sublayers = [partial(watched, sublayer) for sublayer in model.sublayers]
    prompts = [min(length, release.config.max_position_embeddings // 2) for length in PROMPTS]
    table = np.arange(3 * (1 + max(prompts) // page_size), dtype=np.int32).reshape(3, -1)  # slot 0 holds no request
    cache.allocate(table.size, len(table))
    generator, pages = torch.Generator().manual_seed(0), torch.from_numpy(table).to(device.place)
    for spans in (
        tuple(Span(slot, 0, length, scored=True) for slot, length in enumerate(prompts, 1)),
        tuple(Span(slot, length, 1) for slot, length in enumerate(prompts, 1)),
    ):
        shape = Shape.of(spans)
        packed = torch.from_numpy(pack(spans, table, page_size, shape)).to(device.place)
        tokens = torch.randint(VOCABULARY, [shape.tokens], generator=generator, dtype=torch.int32).to(device.place)
        hidden = model(tokens, Layout.view(packed, shape, pages, page_size, 1 + max(prompts), spans))
        outputs["The final states"].append(hidden.to("cpu", torch.float32))
    return outputs
