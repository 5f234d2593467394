"""The Compose files, as Compose itself resolves them."""

import json
import os
from pathlib import Path

import yaml

from tests.deploy import dockerfile
from tests.deploy.tools import DEPLOY, run
from tests.server.client import SMOLLM2


def services(*extra_files, **environment):
    files = (f"--file={DEPLOY / name}" for name in ("compose.yaml", *extra_files))
    resolved = run("docker-compose", *files, "config", "--format=json", env={"PATH": os.defpath} | environment)
    return json.loads(resolved)["services"]


def test_by_default_it_serves_a_small_model_to_this_machine_alone(start):
    everything = services()
    pronk = everything["pronk"]
    started = start(pronk["build"]["target"], pronk["command"], pronk["environment"])

    assert (started.config.model, started.config.device, started.options.api_keys) == (SMOLLM2, "cpu", ())
    assert pronk["stop_grace_period"] == "1m30s" and started.options.shutdown_timeout <= 80
    assert {port["host_ip"] for service in everything.values() for port in service["ports"]} == {"127.0.0.1"}


def test_on_gpus_it_takes_a_model_flags_and_a_key(start):
    flags = """-tp 4 -sc '{"method": "mtp"}'"""
    pronk = services("compose.gpu.yaml", MODEL="zai-org/GLM-5.3-Flash", ARGS=flags, PRONK_API_KEY="secret")["pronk"]
    started = start(pronk["build"]["target"], pronk["command"], pronk["environment"])
    config = started.config

    assert (config.model, config.device, config.tensor_parallel_size) == ("zai-org/GLM-5.3-Flash", "cuda", 4)
    assert (config.num_speculative_tokens, started.options.api_keys) == (1, ("secret",))
    assert [volume["target"] for volume in pronk["volumes"]] == dict(dockerfile.steps("gpu"))["VOLUME"].split()
    assert int(pronk["shm_size"]) >= 2**30


def test_grafana_finds_its_dashboard_and_prometheus_and_that_finds_pronk():
    everything = services()
    binds = (volume for service in everything.values() for volume in service["volumes"] if volume["type"] == "bind")
    files = {bind["target"]: yaml.safe_load(Path(bind["source"]).read_text()) for bind in binds}
    address = {name: f"{name}:{service['ports'][0]['target']}" for name, service in everything.items()}
    [job] = files["/etc/prometheus/prometheus.yml"]["scrape_configs"]
    [source] = files["/etc/grafana/provisioning/datasources/pronk.yaml"]["datasources"]
    [provider] = files["/etc/grafana/provisioning/dashboards/pronk.yaml"]["providers"]
    home = everything["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]

    assert job["static_configs"] == [{"targets": [address["pronk"]]}]
    assert source["url"] == f"http://{address['prometheus']}"
    assert files[home]["panels"] and os.path.dirname(home) == provider["options"]["path"]
