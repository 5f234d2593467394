"""A request's sampling fields, over the model's defaults."""

from pathlib import Path
from typing import Self, TypeVar

import msgspec
from msgspec import Struct

from pronk_engine import SamplingParams, StartupError
from pronk_server.schema import Count, GenerationBody, Probability, RepetitionPenalty, Temperature, TopK

T = TypeVar("T")


class SamplingDefaults(Struct, frozen=True):
    """The fields of generation_config.json that stand in for those a request leaves out."""

    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_k: TopK | None = None
    min_p: Probability | None = None
    repetition_penalty: RepetitionPenalty | None = None
    max_new_tokens: Count | None = None

    @classmethod
    def choose(cls, source: str, model_folder: Path | None) -> Self:
        """`source` is the value of --generation-config: auto, vllm or a folder."""
        if source in ("auto", "vllm"):
            return cls.read(model_folder if source == "auto" else None)
        if not ((folder := Path(source).expanduser()) / "generation_config.json").exists():
            raise StartupError(
                f"--generation-config must be auto, vllm or a folder with a generation_config.json, not {source!r}."
            )
        return cls.read(folder)

    @classmethod
    def read(cls, folder: Path | None) -> Self:
        if folder is None or not (file := folder / "generation_config.json").exists():
            return cls()
        try:
            return msgspec.json.decode(file.read_text("utf-8-sig"), type=cls)
        except (OSError, UnicodeDecodeError, msgspec.DecodeError) as error:
            raise StartupError(f"Cannot read {file}: {error}.") from error


def sampling_params(body: GenerationBody, defaults: SamplingDefaults, further_eos: tuple[int, ...]) -> SamplingParams:
    """`max_tokens` is None if the request gives none, since its default depends on the route and the prompt."""
    return SamplingParams(
        max_tokens=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
        min_tokens=body.min_tokens or 0,
        temperature=_first(body.temperature, defaults.temperature, otherwise=1.0),
        top_p=_first(body.top_p, defaults.top_p, otherwise=1.0),
        top_k=_first(body.top_k, defaults.top_k, otherwise=0),
        min_p=_first(body.min_p, defaults.min_p, otherwise=0.0),
        seed=body.seed,
        presence_penalty=body.presence_penalty or 0.0,
        frequency_penalty=body.frequency_penalty or 0.0,
        repetition_penalty=_first(body.repetition_penalty, defaults.repetition_penalty, otherwise=1.0),
        logit_bias=body.logit_bias or {},
        stop_token_ids=(*(body.stop_token_ids or ()), *(() if body.ignore_eos else further_eos)),
        ignore_eos=bool(body.ignore_eos),
    )


def choice_seed(seed: int | None, sample: int) -> int | None:
    """The seed for one of a prompt's `n` samples. The stride keeps neighbouring seeds from sharing samples."""
    return None if seed is None else (seed + sample * 0x9E3779B97F4A7C15) % 2**63


def _first(*values: T | None, otherwise: T) -> T:
    return next((value for value in values if value is not None), otherwise)
