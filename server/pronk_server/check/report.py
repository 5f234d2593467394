"""Runs a check's stages in order, and prints what each finds."""

import logging
import multiprocessing
import os
import socket
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import typer

from pronk_engine import Capacity, EngineConfig, StartupError
from pronk_engine.check.finding import Finding
from pronk_engine.check.kernels import check_kernels
from pronk_engine.check.machine import describe, fit
from pronk_engine.child import die_with
from pronk_server import lifecycle
from pronk_server.check.questions import Examiner
from pronk_server.headless import run_headless
from pronk_server.options import ServerOptions

log = logging.getLogger(__name__)

MARKS = {True: "ok", False: "FAILED", None: ""}
STAGES = {"Machine": describe, "Fit and links": fit, "Kernels": check_kernels}


class _Notes(logging.Handler):
    """Keeps what the ranks note as they start: chiefly how their collectives compare with NCCL's."""

    def __init__(self) -> None:
        super().__init__()
        self.findings: list[Finding] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.findings.append(Finding(record.getMessage(), False if record.levelno >= logging.WARNING else None))


def run(config: EngineConfig, options: ServerOptions, listener: socket.socket) -> None:
    """Raises StartupError if anything fails."""
    results, notes, finished = [], _Notes(), False

    def show(findings: Iterable[Finding]) -> None:
        for text, passed in findings:
            results.append(passed)
            typer.echo(f"  {MARKS[passed]:<6}  {text}")

    def examine(capacity: Capacity) -> None:
        nonlocal finished
        typer.echo("Collectives, and other notes from the start")
        show(notes.findings or [Finding("Not checked: only several ranks on GPUs use Pronk's own")])
        typer.echo("Answers")
        examiner = Examiner(listener.getsockname(), next(iter(options.api_keys), None), "cuda" in capacity.device)
        show(
            examiner.random_weights()
            if config.load_format == "dummy"
            else examiner.questions(config.enable_prefix_caching)
        )
        typer.echo(f"{results.count(True)} checks passed, and {results.count(False)} failed.")
        finished = True

    # In a process of their own, so that the GPUs are empty again for the ranks.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), die_with, (os.getpid(),)) as pool:
        for title, stage in STAGES.items():
            typer.echo(title)
            try:
                show(pool.submit(stage, config).result())
            except StartupError:
                raise
            except Exception as error:  # a missing compiler, a kernel's fault, or the process's death
                log.exception("The stage failed.")
                show([Finding(f"{type(error).__name__}: {error}", False)])
    if config.node_rank:
        run_headless(config, options.shutdown_timeout)
    else:
        logging.getLogger("pronk_engine.children").addHandler(notes)
        lifecycle.run(config, replace(options, ttft_slo_ms=None), listener, examine)
        if not finished:
            raise StartupError("The check was interrupted.")
    if False in results:
        raise StartupError("Some checks failed.")
