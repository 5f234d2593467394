"""One HTML page for one or several results, with no script and nothing to fetch."""

from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from pronk_server.bench import tables
from pronk_server.bench.charts import tick_label
from pronk_server.bench.errors import BenchError, printable
from pronk_server.bench.figures import Figures, columns
from pronk_server.bench.result import Result

MAX_RESULTS = 8  # as many colours as can be told apart


def render(results: list[Result]) -> str:
    if len(results) > MAX_RESULTS:
        raise BenchError(f"A report takes {MAX_RESULTS} results at the most, not {len(results)}.")
    given = [printable(result.label) for result in results]
    labels = [label if given.count(label) == 1 else f"{label} ({run + 1})" for run, label in enumerate(given)]
    figures = Figures(results, labels)
    details = figures.details()
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(number=tables.number, tick=tick_label, printable=printable, columns=columns)
    return environment.from_string(_text("report.html")).render(
        style=_text("report.css"),
        results=results,
        labels=labels,
        tables=tables,
        sweeps=list(figures.against_load()),
        details=details,
        opened=max(reversed(details), key=lambda detail: detail.runs, default=None),  # the heaviest that most share
    )


def _text(name: str) -> str:
    return files("pronk_server.bench").joinpath(name).read_text("utf-8")
