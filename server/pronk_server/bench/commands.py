"""The commands `pronk bench` and `pronk report`. They import their work late, so that `pronk --help` stays quick."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from pronk_server.bench import flags
from pronk_server.bench.errors import BenchError, printable
from pronk_server.bench.result import Load, Mode, Search, Targets, Workload, read_result

_DURATION_S = 30.0
_SECONDS = flags.positive(flags.MAX_SECONDS)
_MILLISECONDS = flags.positive(flags.MAX_SECONDS * 1000)

commands = typer.Typer()


@commands.command()
def bench(
    url: Annotated[str, Argument(help="The server, as in http://127.0.0.1:8000 or https://example.com/v1.")],
    model: Annotated[str | None, Option(help="The model to ask for.", show_default="the first listed")] = None,
    api_key: Annotated[
        str | None, Option(metavar="KEY", envvar=["PRONK_API_KEY", "OPENAI_API_KEY"], help="Sent as a bearer token.")
    ] = None,
    rate: Annotated[
        Any, Option(parser=flags.rates, metavar="R,...", help="Open loop: Poisson arrivals a second. A list sweeps.")
    ] = None,
    concurrency: Annotated[
        Any,
        Option(parser=flags.concurrencies, metavar="N,...", help="Closed loop: requests kept open.", show_default="1"),
    ] = None,
    requests: Annotated[int | None, Option(min=1, help="Requests at each load; with --turns, conversations.")] = None,
    duration: Annotated[
        float | None,
        Option(parser=_SECONDS, metavar="SECONDS", help="How long new ones start at each load.", show_default="30"),
    ] = None,
    ttft_slo_ms: Annotated[
        float | None, Option(parser=_MILLISECONDS, metavar="MS", help="The target for the time to first token.")
    ] = None,
    tpot_slo_ms: Annotated[
        float | None, Option(parser=_MILLISECONDS, metavar="MS", help="The target for the time per further token.")
    ] = None,
    search: Annotated[
        bool, Option("--search", help="Find the highest rate that meets the targets, starting from --rate.")
    ] = False,
    attainment: Annotated[
        float, Option(parser=flags.positive(1), metavar="SHARE", help="The share of requests that must, in a search.")
    ] = 0.99,
    mode: Annotated[
        Mode | None, Option(help="Chat, or completions of text or of token ids.", show_default="chat")
    ] = None,
    prompt_tokens: Annotated[
        Any, Option(parser=flags.mix, metavar="MIX", help="A length, or a mix: 1024:90,32K:10.", show_default="1024")
    ] = None,
    output_tokens: Annotated[
        Any, Option(parser=flags.mix, metavar="MIX", help="Likewise, held to with ignore_eos.", show_default="128")
    ] = None,
    shared_prefix: Annotated[
        int | None, Option(parser=flags.tokens, metavar="TOKENS", help="Shared tokens, put before each prompt's own.")
    ] = None,
    prefixes: Annotated[
        int | None, Option(min=1, max=65536, help="How many different shared prefixes.", show_default="1")
    ] = None,
    turns: Annotated[int | None, Option(min=1, max=10000, help="Requests in a conversation.", show_default="1")] = None,
    turn_tokens: Annotated[
        int | None, Option(parser=flags.tokens, metavar="TOKENS", help="What a later turn adds.", show_default="128")
    ] = None,
    think_time: Annotated[
        float | None, Option(parser=_SECONDS, metavar="SECONDS", help="The pause before a later turn.")
    ] = None,
    vocab_size: Annotated[
        int | None, Option(min=2, max=2**31 - 1, help="Token ids are drawn below this.", show_default="32000")
    ] = None,
    file: Annotated[Path | None, Option(help="Send the requests in this JSON Lines file instead.")] = None,
    extra_body: Annotated[
        Any, Option(parser=flags.json_object, metavar="JSON", help="Fields for every request. A null removes one.")
    ] = None,
    seed: Annotated[int, Option(min=0, max=2**53, help="Fixes the arrival times and the lengths.")] = 0,
    prompt_seed: Annotated[
        int | None, Option(min=0, max=2**53, help="Fixes the prompts' contents too, which a cache may then hold.")
    ] = None,
    timeout: Annotated[float, Option(parser=_SECONDS, metavar="SECONDS", help="The limit for a whole reply.")] = 600,
    label: Annotated[str | None, Option(help="The run's name in reports.", show_default="the file's name")] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="The JSON result.", show_default="bench-TIME.json")
    ] = None,
) -> None:
    """Measure an OpenAI-compatible server under load.

    Lengths may be written as 32k (32,000) or 32K (32,768). Ctrl-C keeps what was measured.
    """
    from pronk_server.bench import terminal
    from pronk_server.bench.address import Address
    from pronk_server.bench.experiment import Experiment
    from pronk_server.bench.replay import read_bodies

    with _errors_in_one_line():
        synthetic: dict[str, Any] = {
            "mode": mode,
            "prompt_tokens": prompt_tokens,
            "shared_prefix": shared_prefix,
            "prefixes": prefixes,
            "turns": turns,
            "turn_tokens": turn_tokens,
            "think_time": think_time,
            "vocab_size": vocab_size,
            "prompt_seed": prompt_seed,
        }
        workload = _workload(file, synthetic, output_tokens, extra_body or {}, seed)
        bodies = read_bodies(file) if file else None
        if bodies and not (duration or search):
            requests = requests or len(bodies)
        targets = Targets(ttft_slo_ms, tpot_slo_ms)
        if search and (len(rate or ()) != 1 or targets == Targets()):
            raise BenchError("--search needs one --rate to start from, and --ttft-slo-ms or --tpot-slo-ms.")
        if search and requests:
            raise BenchError("--search takes --duration, not --requests: a fixed number says little of a high rate.")
        output = output or Path(f"bench-{datetime.now():%Y%m%d-%H%M%S}.json")
        _check_output(output, [file] if file else [])
        experiment = Experiment(
            address=Address.parse(url, api_key),
            model=model and printable(model),
            label=printable(label or output.stem),
            workload=workload,
            bodies=bodies,
            loads=_loads(rate, concurrency, requests, duration, workload.turns),
            targets=targets,
            search=Search(attainment) if search else None,
            timeout_s=timeout,
            output=output,
        )
        experiment.run()
        if (result := experiment.result) and result.points:
            terminal.show_result(result)
            typer.echo(printable(f"Saved {output}. `pronk report {output}` draws it."), err=True)
        if experiment.stopped_by:
            raise typer.Exit(128 + experiment.stopped_by)
        if not (result and any(point.summary.requests_per_s for point in result.points)):
            raise BenchError("No request succeeded.")


@commands.command()
def report(
    results: Annotated[list[Path], Argument(help="Result files of `pronk bench`. Several are overlaid.")],
    output: Annotated[Path, Option("--output", "-o", help="The HTML page.")] = Path("report.html"),
) -> None:
    """Print the tables of results, and draw them in one HTML page."""
    from pronk_server.bench import terminal
    from pronk_server.bench.report import render

    with _errors_in_one_line():
        _check_output(output, results)
        if output.suffix == ".json":
            raise BenchError(f"--output {output} is named like a result, and the report is HTML.")
        opened = list(map(read_result, results))
        output.write_text(render(opened), "utf-8")
        for result in opened:
            terminal.show_result(result)
        typer.echo(printable(f"Saved {output}."), err=True)


def _workload(file: Path | None, synthetic: dict[str, Any], outputs: Any, extra: dict[str, Any], seed: int) -> Workload:
    given: dict[str, Any] = {name: value for name, value in synthetic.items() if value is not None}
    if extra.get("stream", True) is not True or extra.get("n") not in (None, 1):
        raise BenchError("--extra-body cannot change `stream` or `n`: each request is timed as one stream.")
    if file:
        if given:
            raise BenchError(f"--{next(iter(given)).replace('_', '-')} shapes made-up prompts, so not those of --file.")
        return Workload(file=printable(file.name), output_tokens=outputs or (), extra_body=extra, seed=seed)
    for name, needed in ("prefixes", "shared_prefix"), ("turn_tokens", "turns"), ("think_time", "turns"):
        if name in given and needed not in given:
            raise BenchError(f"--{name} needs --{needed}.".replace("_", "-"))
    given = {"prompt_tokens": flags.mix("1024"), "prompt_seed": secrets.randbits(53), **given}
    think_time = given.pop("think_time", 0.0)
    outputs = outputs or flags.mix("128")
    return Workload(**given, think_time_s=think_time, output_tokens=outputs, extra_body=extra, seed=seed)


def _loads(
    rates: list[float] | None, concurrencies: list[int] | None, count: int | None, seconds: float | None, turns: int
) -> list[Load]:
    from pronk_server.bench.traffic import MAX_REQUESTS, planned_count

    if rates and concurrencies:
        raise BenchError("Give --rate for an open loop or --concurrency for a closed one, not both.")
    if count and seconds:
        raise BenchError("Give --requests or --duration, not both.")
    seconds = None if count else seconds or _DURATION_S
    loads = [Load(rate, None, count, seconds) for rate in rates or ()]
    loads = loads or [Load(None, concurrency, count, seconds) for concurrency in concurrencies or [1]]
    for load in loads:
        if (total := (planned_count(load) or 0) * turns) > MAX_REQUESTS:
            raise BenchError(f"{load} would take {total:,} requests, over the limit of {MAX_REQUESTS:,} at one load.")
        if count and count < (load.concurrency or 0):
            raise BenchError(f"{count:,} requests cannot keep {load.concurrency:,} open. Raise --requests.")
    return loads


def _check_output(path: Path, inputs: list[Path]) -> None:
    """Before the work, so that none is lost."""
    if path.exists() and any(each.exists() and path.samefile(each) for each in inputs):
        raise BenchError(f"--output {path} would overwrite an input.")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise BenchError(f"Cannot write --output {path}: it must be a file in a folder that exists and is writable.")


@contextmanager
def _errors_in_one_line() -> Iterator[None]:
    try:
        yield
    except (BenchError, OSError) as error:
        typer.echo(f"error: {printable(str(error))}", err=True)
        raise typer.Exit(1) from None
