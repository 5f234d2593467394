"""What sets each family of models apart, beyond what its template shows when probed."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pronk_engine.presets import PRESETS, is_preset
from pronk_server.prompts import deepseek
from pronk_server.prompts.spelling import GRANITE, PLAIN, Spelling
from pronk_server.prompts.template import Template


@dataclass(frozen=True)
class Family:
    model_types: tuple[str, ...] = ()
    architectures: tuple[str, ...] = ()  # how their names begin
    nearest_effort: Mapping[str, str] = field(default_factory=dict)  # for the levels that the model lacks
    # A pattern. A template without it teaches calls that the family's parser would not recognise.
    call_start: str = ""
    spelling: Spelling = PLAIN
    result_ids: bool = True  # whether results keep their `tool_call_id`
    template: Template | None = None  # for a checkpoint that has none


FAMILIES = {
    "glm": Family(
        model_types=("glm5_next", "glm5_next_text"),
        architectures=("Glm5Next",),
        # It cannot stop thinking, and takes any level but `low` and `high` for `max`.
        nearest_effort={"none": "low", "minimal": "low", "medium": "high", "xhigh": "max"},
        # Given ids, the template takes quadratic time to sort results that are sorted already.
        result_ids=False,
    ),
    "minimax": Family(
        model_types=("minimax_m3", "minimax_m3_vl", "minimax_m3_vl_text"),
        architectures=("MiniMaxM3",),
    ),
    "deepseek": Family(
        model_types=("deepseek_v4", "deepseek_ref"),
        architectures=("DeepseekV4",),
        nearest_effort={"minimal": "low", "medium": "low", "xhigh": "max"},
        template=deepseek.render,
    ),
    "granite": Family(
        # Granite 4's hybrids call tools in the plain syntax.
        model_types=("granite", "granitemoe"),
        architectures=("GraniteForCausalLM", "GraniteMoeForCausalLM"),
        call_start=r"<\|tool_call\|>",
        spelling=GRANITE,
    ),
    "plain": Family(call_start=r"<tool_call>\s*\{"),
}


def family_of(folder: Path | None, model: str) -> str:
    """`folder` holds the model's `config.json`, unless `model` names a preset."""
    config = PRESETS[model] if is_preset(model) else _read_config(folder)
    architectures = config.get("architectures")
    architecture = str(architectures[0]) if architectures and isinstance(architectures, list) else ""
    for name, family in FAMILIES.items():
        if config.get("model_type") in family.model_types or architecture.startswith(family.architectures):
            return name
    return "plain"


def _read_config(folder: Path | None) -> dict[str, Any]:
    try:
        config = json.loads((folder / "config.json").read_text("utf-8-sig")) if folder else {}
    except (OSError, ValueError):
        return {}  # the engine reads the same file, and says what is wrong with it
    return config if isinstance(config, dict) else {}
