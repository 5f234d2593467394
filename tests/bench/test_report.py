"""Result files, and the page that is made of them."""

import json
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest

from tests.bench.mock import refusal

# From a run on the scripted engine. Every later release must open it, so it is never written again.
VERSION_1 = Path(__file__).with_name("result-v1.json")


class Page(HTMLParser):
    def __init__(self):
        super().__init__()
        self.elements, self.text = [], ""
        self.source = Path("report.html").read_text()
        self.feed(self.source)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def paths(self, classes):
        return [attrs["d"] for tag, attrs in self.elements if tag == "path" and attrs["class"] == classes]


def test_a_version_1_result_opens(pronk):
    run = pronk(f"report {VERSION_1}")

    assert run.code == 0
    for point in json.loads(VERSION_1.read_text())["points"]:
        row = re.search(rf"^ *{point['load']['rate']:g}/s +all +(\S+) +\S+ +(\S+)", run.output, re.MULTILINE)
        expected = [point["summary"]["ttft_ms"][level] for level in ("p50", "p99")]
        assert [float(cell.replace(",", "")) for cell in row.groups()] == pytest.approx(expected, rel=0.005)
        assert f"<td>{row[2]}</td>" in Page().source
    assert all(each in Page().text for each in ("Against load", "distribution", "Timeline", "modelled link", "queue"))


def test_unlike_results_are_overlaid_in_a_page_that_fetches_nothing(bench, pronk):
    bench("--prompt-tokens 40 --output-tokens 3 --concurrency 1,2 --requests 2")
    assert pronk(f"report {VERSION_1} result.json {VERSION_1}").code == 0

    page = Page()
    assert page.paths("line run0") == page.paths("line run2") != page.paths("line run1") != []
    assert not {tag for tag, _ in page.elements} & {"script", "link", "img", "iframe", "object"}
    assert all(attrs.get("href", "#").startswith("#") and "src" not in attrs for _, attrs in page.elements)
    assert "url(" not in page.source and "@import" not in page.source


def test_a_slower_run_is_drawn_higher(pronk):
    slower = json.loads(VERSION_1.read_text())
    for point in slower["points"]:
        point["classes"][0]["ttft_ms"]["p99"] *= 10
    Path("slower.json").write_text(json.dumps(slower))
    pronk(f"report {VERSION_1} slower.json")

    fast, slow = ([each.split() for each in Page().paths(f"line run{run}")[0][1:].split("L")] for run in (0, 1))
    assert [x for x, _ in fast] == [x for x, _ in slow]
    rises = [float(low) - float(high) for (_, low), (_, high) in zip(fast, slow, strict=True)]
    assert rises[0] > 10 and rises == pytest.approx([rises[0]] * 2, abs=0.2)  # one decade of a logarithmic axis


def test_other_peoples_text_stays_text(bench, mock, pronk):
    markup = '</title><video a="[/red]:smile:{{7*7}}">'

    async def fault(number, request):
        return refusal(500, f"error{markup}\x1b[2J") if number else None

    mock.fault, mock.models = fault, {"data": [{"id": f"model{markup}\x1b[2J"}]}
    run = bench(f"--requests 2 --output-tokens 1 --label 'label{markup}\x1b[2J'")
    pronk("report result.json")

    page = Page()
    for shown in run.output, page.text:
        assert all(f"{name}{markup}\ufffd[2J" in shown for name in ("label", "model", "error"))
    assert "video" not in {tag for tag, _ in page.elements}


def test_a_result_that_an_editor_saved_gives_the_same_page(pronk):
    pronk(f"report {VERSION_1}")
    clean = Page().source
    edited = json.dumps(json.loads(VERSION_1.read_text()) | {"a later field": 1}, indent=2)
    Path("edited.json").write_text(edited, "utf-8-sig", newline="\r\n")
    assert (pronk("report edited.json").code, Page().source) == (0, clean)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format": "pronk-bench", "version": 2, "points": 3}', "has version 2, and this Pronk reads version 1"),
        ('{"format": "pronk-bench", "version": 1}', "missing required field"),
        ('{"benchmarks": []}', "is not a result of `pronk bench`"),
        ('{"format": "pronk-be', "truncated"),
    ],
)
def test_another_file_is_refused_with_the_reason(content, message, pronk):
    Path("in.json").write_text(content)
    run = pronk("report in.json")
    assert run.code == 1 and "in.json" in run.output and message in run.output


def test_a_report_does_not_overwrite_its_input(pronk):
    Path("in.json").write_bytes(VERSION_1.read_bytes())
    assert "would overwrite an input" in pronk("report in.json -o ./in.json").output
    assert "named like a result" in pronk("report in.json -o other.json").output
    assert Path("in.json").read_bytes() == VERSION_1.read_bytes()
