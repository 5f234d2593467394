"""A real Prometheus scrapes a real server under load, and answers every query in deploy/."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import pytest
import yaml

from tests.deploy.tools import DEPLOY, free_address, manifests, program, running, small_model
from tests.server.client import COMPLETIONS, eventually
from tests.server.process import pronk_serve

DASHBOARD = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())
PANELS = {panel["title"]: panel["targets"] for panel in DASHBOARD["panels"]}


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    """Gives a query's value by each series' labels, once there has been traffic between two scrapes."""
    program("prometheus")
    folder, address = tmp_path_factory.mktemp("monitoring"), free_address()
    flags = "--load-format=dummy", "--served-model-name=small", "--max-num-seqs=2", "--max-num-queued-reqs=6"
    with pronk_serve(folder, small_model(folder / "model"), *flags) as server:
        config = yaml.safe_load((DEPLOY / "monitoring/prometheus.yaml").read_text())
        config["global"]["scrape_interval"] = "250ms"
        # A PodMonitor adds this label.
        target = {"targets": [server.http.base_url.netloc.decode()], "labels": {"namespace": "glm-5-3-flash"}}
        config["scrape_configs"][0]["static_configs"] = [target]
        (folder / "config").write_text(json.dumps(config))
        flags = f"--config.file={folder}/config", f"--storage.tsdb.path={folder}", f"--web.listen-address={address}"
        with (
            running(log := folder / "prometheus.log", "prometheus", *flags),
            httpx.Client(base_url=f"http://{address}/api/v1", trust_env=False) as prometheus,
        ):

            def ask(query, **when):
                query = query.replace("$model", "small").replace("$__rate_interval", "5m")
                reply = prometheus.get("/query", params={"query": query} | when).json()
                assert reply["status"] == "success", reply
                return [(series["metric"], float(series["value"][1])) for series in reply["data"]["result"]]

            def request(_):
                server.http.post(COMPLETIONS, json={"prompt": list(range(40)), "max_tokens": 32, "ignore_eos": True})

            def overload_is_seen():
                with ThreadPoolExecutor(12) as pool:
                    list(pool.map(request, range(12)))
                waited = ask("max_over_time(vllm:num_requests_waiting[5m]) > 0")
                return waited and ask("max_over_time(pronk:request_refused_total[5m]) > 0")

            server.wait_until_ready()
            assert eventually(lambda: "ready to receive" in log.read_text()), log.read_text()
            assert eventually(lambda: ask("vllm:num_requests_running"))
            assert eventually(overload_is_seen)
            # On a busy machine a scrape may time out and blank every series, so ask as of one that did not.
            count, scrapes = "vllm:time_to_first_token_seconds_count", []
            complete = f"timestamp({count}) and {count} == {server.metric(count)}"
            assert eventually(lambda: scrapes.extend(ask(complete)) or scrapes)
            yield partial(ask, time=scrapes[0][1])


@pytest.mark.parametrize("title", PANELS)
def test_each_query_of_a_panel_has_values_and_its_legends_labels(ask, title):
    for target in PANELS[title]:
        series = ask(target["expr"])
        assert series, target
        for labels, value in series:
            assert math.isfinite(value), target
            assert set(re.findall(r"\{\{(\w+)\}\}", target["legendFormat"])) <= labels.keys()


def test_the_stacked_parts_add_up_to_the_mean_ttft(ask):
    parts = [ask(target["expr"])[0][1] for target in PANELS["Mean TTFT, by part"]]
    [(_, mean)] = ask(
        "rate(vllm:time_to_first_token_seconds_sum[5m]) / rate(vllm:time_to_first_token_seconds_count[5m])"
    )

    assert min(parts) > 0
    assert sum(parts) == pytest.approx(mean, rel=0.01)


def test_the_dashboard_offers_the_served_model(ask):
    metric, label = re.fullmatch(r"label_values\((.*), (.*)\)", DASHBOARD["templating"]["list"][1]["query"]).groups()

    assert [labels[label] for labels, _ in ask(metric)] == ["small"]


def test_the_autoscaler_sees_its_own_models_load_and_no_other(ask):
    def answers(model):
        return [
            ask(each["metadata"]["query"]) for each in manifests(model)["ScaledObject", "pronk"]["spec"]["triggers"]
        ]

    [(_, waiting)], [(_, running)] = answers("glm-5.3-flash")

    assert waiting > 0 and running > 0
    assert answers("minimax-m3") == [[], []]


def test_the_endpoint_picker_finds_the_metrics_it_reads(ask):
    # Its `vllm` mapping, but for the LoRA metrics, which it does without.
    for gauge in "num_requests_waiting", "num_requests_running", "kv_cache_usage_perc":
        assert len(ask(f"vllm:{gauge}")) == 1
    [(labels, _)] = ask("vllm:cache_config_info")

    assert int(labels["block_size"]) > 0 and int(labels["num_gpu_blocks"]) > 0
