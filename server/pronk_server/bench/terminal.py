"""Progress on standard error, and a result's tables on standard output."""

import asyncio
import sys
from io import TextIOWrapper
from time import perf_counter
from typing import cast

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

from pronk_server.bench import tables
from pronk_server.bench.errors import printable
from pronk_server.bench.result import Load, Point, Result
from pronk_server.bench.traffic import Traffic, planned_count

_REFRESH_SECONDS = 0.5
_FILE_COLUMNS = 160


async def with_progress(traffic: Traffic, load: Load, turns: int) -> None:
    count, started = planned_count(load), perf_counter()
    console = _console(stderr=True)
    columns = TextColumn(str(load)), BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
    # No thread of its own: that would take the interpreter from the streams for 5 ms at a time.
    bar = Progress(*columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal)
    task = bar.add_task("", total=count * turns if count else load.duration_s)

    async def refresh() -> None:
        while True:
            state = f"{traffic.ended:,} ended, {traffic.failed:,} failed, {len(traffic.records) - traffic.ended:,} open"
            bar.update(task, completed=traffic.ended if count else perf_counter() - started, description=state)
            bar.refresh()
            await asyncio.sleep(_REFRESH_SECONDS)

    with bar:
        refreshing = asyncio.create_task(refresh())
        try:
            await traffic.run()
        finally:
            refreshing.cancel()


def show_point(point: Point) -> None:
    summary = point.summary
    line = f"{point.load}: {summary.outcomes.get('ok', 0):,} of {summary.requests:,} ok in {point.elapsed_s:.1f} s"
    ttft = f", TTFT p99 {tables.number(summary.ttft_ms.p99)} ms" if summary.ttft_ms else ""
    _console(stderr=True).print(line + ttft)


def show_result(result: Result) -> None:
    cast(TextIOWrapper, sys.stdout).reconfigure(errors="replace")  # the locale may lack a label's characters
    console = _console(stderr=False)
    console.print(printable(f"{result.label}: {result.model} at {result.url}"), style="bold", soft_wrap=True)
    console.print(tables.description(result), soft_wrap=True)
    if targets := tables.targets(result):
        console.print(f"Targets: {targets}")
    for table in tables.tables(result):
        columns = (Column("\n".join(each.rsplit(" ", 1)), justify="right", overflow="fold") for each in table.headings)
        shown = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
        for row in table.rows:
            shown.add_row(*row, style=None if row[0] else "dim")
        console.print(f"\n{table.title}", style="bold")
        console.print(shown)
    console.print()
    for note in tables.notes(result):
        console.print(note, style="yellow", soft_wrap=True)


def _console(*, stderr: bool) -> Console:
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else _FILE_COLUMNS
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)
