"""Reads a release's JSON files, and finds the model that serves it."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from pronk_engine.errors import StartupError
from pronk_engine.hub import fetch_metadata
from pronk_engine.models.deepseek import DeepseekV4
from pronk_engine.models.glm import Glm
from pronk_engine.models.granite import GraniteMoe
from pronk_engine.models.llama import Llama
from pronk_engine.models.minimax import MiniMax
from pronk_engine.models.model import Model
from pronk_engine.presets import PRESETS
from pronk_engine.weights.dummy import Dummy

# Each with the `model_type` of its config class in transformers.
ARCHITECTURES: dict[str, tuple[type[Model], str]] = {
    "DeepseekV4ForCausalLM": (DeepseekV4, "deepseek_v4"),
    "Glm5NextForConditionalGeneration": (Glm, "glm5_next"),
    "GraniteMoeForCausalLM": (GraniteMoe, "granitemoe"),
    "LlamaForCausalLM": (Llama, "llama"),
    "MiniMaxM3SparseForConditionalGeneration": (MiniMax, "minimax_m3_vl"),
}
SCHEMES = [("fp8", [128, 128]), ("mxfp8", [1, 32])]  # each quant_method with its weight_block_size


@dataclass(frozen=True)
class Release:
    architecture: type[Model]
    config: Any  # transformers' text config, with its defaults filled in
    fp8: bool  # in either scheme
    mx: bool
    eos_token_ids: tuple[int, ...]

    def dummy(self) -> Dummy:
        """Random weights in the formats that the config announces. Real tensors' own headers tell theirs."""
        fp8 = self.architecture.FP8 if self.fp8 else None
        if self.architecture is not DeepseekV4:
            return Dummy(fp8, self.mx)
        # Early FP4 releases do not say so. Taking them for FP8 would refuse one that fits.
        return Dummy(fp8, self.mx, getattr(self.config, "expert_dtype", "fp4") == "fp4", self.config.n_routed_experts)

    @classmethod
    def find(cls, model: str, revision: str | None = None, download_dir: str | None = None) -> "Release":
        """Downloads the small files of a hub id, but no weights."""
        folder = fetch_metadata(model, revision, download_dir)
        if folder is None:
            return cls.parse(copy.deepcopy(PRESETS[model]), {})
        generation = folder / "generation_config.json"
        return cls.parse(_read(folder / "config.json"), _read(generation) if generation.exists() else {})

    @classmethod
    def parse(cls, raw: dict[str, Any], generation: dict[str, Any]) -> "Release":
        name = str((raw.get("architectures") or [None])[0])
        if name not in ARCHITECTURES:
            raise StartupError(f"Unknown architecture {name}. Pronk serves {', '.join(ARCHITECTURES)}.")
        architecture, model_type = ARCHITECTURES[name]
        if raw.get("model_type") == "deepseek_ref":  # as some FP8 repacks spell it
            raw = raw | {"model_type": "deepseek_v4"}
        scheme = raw.get("quantization_config") or {}
        if raw.get("model_type") != model_type or not isinstance(scheme, dict):
            raise StartupError(
                f"The model's config.json is not valid: {name} needs the model_type {model_type}, "
                "and a quantization_config must be an object."
            )
        if scheme and (scheme.get("quant_method"), scheme.get("weight_block_size")) not in SCHEMES:
            raise StartupError(
                f"Unknown weight format: quant_method {scheme.get('quant_method')!r} with blocks of "
                f"{scheme.get('weight_block_size')}. Pronk reads unquantised weights, "
                f"{' and '.join(f'{method} in blocks of {block}' for method, block in SCHEMES)}."
            )
        _check_assumed(raw, architecture.ASSUMED)
        try:
            config = AutoConfig.for_model(**raw).get_text_config()
        except Exception as error:  # Its validators raise types of their own, which change between versions.
            raise StartupError(f"The model's config.json is not valid: {' '.join(str(error).split())}") from error
        stops = [generation.get("eos_token_id"), config.eos_token_id]
        ids = {token for stop in stops for token in (stop if isinstance(stop, list) else [stop])}
        eos = tuple(sorted(token for token in ids if isinstance(token, int) and 0 <= token < config.vocab_size))
        return cls(architecture, config, bool(scheme), scheme.get("quant_method") == "mxfp8", eos)


def _check_assumed(raw: dict[str, Any], assumed: dict[str, object]) -> None:
    for path, only in assumed.items():
        value: object = raw
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        if value not in (None, only):
            raise StartupError(f"The config sets {path} to {value!r}, but Pronk supports only {only!r}.")


def _read(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"Cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} is not a JSON object.")
    return content
