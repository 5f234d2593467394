"""The table, and the same results as JSON."""

import json
import platform
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch
import triton

from kernel_bench import peers
from kernel_bench.case import OURS, Case
from kernel_bench.catalog import Row
from kernel_bench.ceilings import Ceilings
from kernel_bench.measure import Outcome, correct_times, ratio

FORMAT_VERSION = 1
LONGEST_REASON = 240


class Report:
    """Prints each row, and rewrites the JSON file, as the row comes: a run that is cut short keeps its results."""

    def __init__(self, device: Mapping[str, Any], ceilings: Ceilings, path: Path | None = None) -> None:
        self.device, self.ceilings, self.path = device, ceilings, path
        self.records: list[dict[str, Any]] = []
        self.rows: Counter[str] = Counter()  # in each group of benchmarks
        self.ratios: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))  # by group and rival
        self.heading = ""
        self.explained: set[tuple[str, str]] = set()
        read, fp8, bf16 = (ceiling / 1e12 for ceiling in ceilings)
        print(f"{device['name']}: read {read:.2f} TB/s, FP8 {fp8:.0f} TFLOP/s, bf16 {bf16:.0f} TFLOP/s.")
        print("Times are µs a call. The ratio is ours over the best rival's, and the error is ours.", flush=True)

    def add(self, row: Row, case: Case, outcomes: Mapping[str, Outcome]) -> None:
        floor = self.ceilings.floor(case.work)
        self._print(row, outcomes, floor)
        self._tally(row, outcomes)
        self.records.append(
            {
                "name": row.name,
                "shape": dict(row.shape),
                "size": row.size,
                "calls_per_graph": len(case.inputs),
                **case.work._asdict(),
                "floor_microseconds": floor,
                "over_floor": _over_floor(outcomes, floor),
                "ratio": ratio(outcomes),
                "contenders": {name: asdict(outcome) for name, outcome in outcomes.items()},
            }
        )
        if self.path:
            self._save(self.path)

    def summarise(self) -> None:
        if self.ratios:
            print("\nOurs over each rival, as a geometric mean of the rows where both are right:")
        for group, means in self._means().items():
            cells = (
                f"{name} {each['ratio']:.3f} ({each['rows']} of {self.rows[group]})" for name, each in means.items()
            )
            print(f"    {group}: {', '.join(cells)}", flush=True)

    def _tally(self, row: Row, outcomes: Mapping[str, Outcome]) -> None:
        times = correct_times(outcomes)
        ours = times.pop(OURS, None)
        # One kernel over two types of cache also gets one mean for both.
        for group in {row.name, re.sub(r"^((index|block)-\w+)-\w+$", r"\1-*", row.name)}:
            self.rows[group] += 1
            if ours:
                for name, time in times.items():
                    self.ratios[group][name].append(ours / time)

    def _means(self) -> dict[str, dict[str, dict[str, float]]]:
        return {
            group: {name: {"ratio": geometric_mean(each), "rows": len(each)} for name, each in rivals.items()}
            for group, rivals in sorted(self.ratios.items())
        }

    def _print(self, row: Row, outcomes: Mapping[str, Outcome], floor: float) -> None:
        ours = outcomes.get(OURS, Outcome())
        cells = {
            "size": str(row.size),
            **{name: _time(outcome) for name, outcome in outcomes.items()},
            "ratio": _number(ratio(outcomes), ".3f"),
            "floor": f"{floor:.1f}",
            "/floor": _number(_over_floor(outcomes, floor), ".2f"),
            "error": _number(ours.error, ".2g"),
        }
        shape = ", ".join(f"{dimension} {value}" for dimension, value in row.shape.items())
        heading = f"\n{row.name}: {shape}\n" + " ".join(f"{name:>8}" for name in cells)
        lines = [] if heading == self.heading else [heading]
        self.heading = heading
        lines.append(" ".join(cell.rjust(max(8, len(name))) for name, cell in cells.items()))
        for name, outcome in outcomes.items():
            if outcome.reason and (name, outcome.reason) not in self.explained:
                self.explained.add((name, outcome.reason))
                lines.append(f"    {name} {outcome.status}: {outcome.reason[:LONGEST_REASON]}")
            lines += [f"    {name}: {time:8.1f} {kernel[:70]}" for kernel, time in outcome.kernels.items()]
        print(*lines, sep="\n", flush=True)

    def _save(self, path: Path) -> None:
        ours = {"python": platform.python_version(), "torch": torch.__version__, "triton": triton.__version__}
        document = {
            "format_version": FORMAT_VERSION,
            "device": self.device,
            "versions": ours | {"cuda": torch.version.cuda} | peers.versions(),
            "ceilings_per_second": self.ceilings._asdict(),
            "rows": self.records,
            "geometric_means": self._means(),
        }
        path.write_text(json.dumps(document, indent=1, allow_nan=False) + "\n")


def describe_device() -> dict[str, Any]:
    card = torch.cuda.get_device_properties()
    return {"name": card.name, "sms": card.multi_processor_count, "l2_bytes": card.L2_cache_size}


def _over_floor(outcomes: Mapping[str, Outcome], floor: float) -> float | None:
    ours = correct_times(outcomes).get(OURS)
    return ours and ours / floor


def _time(outcome: Outcome) -> str:
    if outcome.status != "ok" or outcome.microseconds is None:
        return outcome.status
    return f"{outcome.microseconds:.{2 if outcome.microseconds < 100 else 1}f}"


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
