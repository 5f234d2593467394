"""The command line of run.py."""

import argparse
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import get_args

import torch

from kernel_bench import peers
from kernel_bench.case import OURS, Rivals
from kernel_bench.catalog import DIMENSIONS, NAMES, Row, option, select
from kernel_bench.ceilings import measure_ceilings
from kernel_bench.measure import measure
from kernel_bench.moe import VLLM_MOE
from kernel_bench.precompile import compiling
from kernel_bench.report import Report, describe_device

HELP = {
    "rows": "cache rows that a token attends to",
    "context": "cache rows that they are chosen from, in each sequence",
    "start": "tokens before the chunk",
    "queries": "query tokens a sequence",
    "ranks": "that share the experts; --experts counts one rank's",
}


def whole(text: str) -> int:
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def has_hopper() -> bool:
    return torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Checks and times Pronk's kernels beside their best peers, which prepare_peers.py fetches.",
        epilog=f"Benchmarks: {', '.join(NAMES)}.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--only", action="append", default=[], metavar="NAME", help="a benchmark, or a prefix of several; may repeat")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    add("--profile", action="store_true", help="also print the GPU time of each contender's kernels")
    add("--rivals", choices=get_args(Rivals), default="peers", help="tilings: our own kernel under each of its tilings")
    add("--rival", action="append", default=[], metavar="NAME", help="keep only rivals with this prefix; may repeat")
    add("--jobs", type=positive, default=1, metavar="N", help="first compile all kernels in N processes")
    add("--compile-only", action="store_true", help="stop after compiling")
    add = parser.add_argument_group("shapes", "Each replaces the default in the benchmarks that have it.").add_argument
    add(
        "--sizes",
        type=lambda text: [positive(size) for size in text.split(",")],
        default=[],
        metavar="N,N",
        help="tokens; for moe-deepseek and *-ep8, rows an expert; for mega, tokens a rank; "
        "for *-decode, sequences; for kda-prefill, tokens a sequence",
    )
    for dimension in DIMENSIONS:
        add(option(dimension), type=whole if dimension == "start" else positive, metavar="N", help=HELP.get(dimension))
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 1 if one of our kernels fails or is wrong. A peer's trouble is only reported."""
    parser = make_parser()
    options = parser.parse_args(arguments)
    dimensions = {name: value for name in DIMENSIONS if (value := getattr(options, name)) is not None}
    try:
        rows = select(options.only, options.sizes, **dimensions)
    except ValueError as error:
        parser.error(str(error))
    if options.json and (options.json.is_dir() or not os.access(options.json.parent, os.W_OK)):
        parser.error(f"--json: cannot write {options.json}")
    if not has_hopper():
        sys.exit("The kernel benchmark needs a Hopper GPU (H100, H200 or H20), and torch sees none.")
    if options.jobs > 1 or options.compile_only:
        with compiling(rows, options.jobs, options.rivals, options.rival), suppress(peers.MissingPeerError):
            needs_vllm = any(row.name.startswith(("moe-glm", "moe-deepseek", "mega", "dense-fp8")) for row in rows)
            if needs_vllm and options.rivals == "peers" and not options.compile_only:
                peers.load(VLLM_MOE)  # takes as long as many compiles
    if options.compile_only:
        return 0
    report = Report(describe_device(), measure_ceilings(), options.json)
    failures = sum(not run(row, report, options.rivals, options.rival, options.profile) for row in rows)
    report.summarise()
    if failures:
        print(f"\nOur kernels failed in {failures} of {len(rows)} rows.", file=sys.stderr)
    return int(failures > 0)


def run(row: Row, report: Report, rivals: Rivals, only: Sequence[str], profile: bool) -> bool:
    """Whether our kernel was right."""
    torch.cuda.empty_cache()  # the last row's graphs keep their memory until then
    case = row.build()
    outcomes = measure(case, case.contenders(rivals, only), profile=profile)
    report.add(row, case, outcomes)
    return outcomes[OURS].status == "ok"
