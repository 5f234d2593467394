"""Runs the programs that check deploy/, and reads its files as they do."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import psutil
import pytest
import yaml

from tests import releases
from tests.server.process import free_port

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
MODELS = sorted(path.name for path in (DEPLOY / "kubernetes/models").iterdir())
CUSTOM = yaml.safe_load(Path(__file__).with_name("custom_resources.yaml").read_text())


def program(name):
    """Its path. Skips the test if it is absent."""
    found = shutil.which(name, path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))
    return found or pytest.skip(f"needs {name}: docs/deployment.md says where to get it")


def run(name, *args, **options):
    done = subprocess.run([program(name), *map(str, args)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


@contextmanager
def running(log, name, *args):
    command = [program(name), *map(str, args)]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for child in psutil.Process(process.pid).children():
                    child.kill()
                process.kill()


def free_address():
    return f"127.0.0.1:{free_port()}"


def small_model(folder):
    """For dummy weights."""
    folder.mkdir()
    sizes = {"num_hidden_layers": 1, "vocab_size": 512, "hidden_size": 256, "num_attention_heads": 4}
    (folder / "config.json").write_text(json.dumps(releases.SMOLLM2 | sizes | {"num_key_value_heads": 2}))
    return folder


@cache
def manifests(model):
    """A model's built resources, by kind and name."""
    built = yaml.safe_load_all(run("kustomize", "build", DEPLOY / "kubernetes/models" / model))
    return {(each["kind"], each["metadata"]["name"]): each for each in built}


def server_pods(model):
    """The pod template of each node of one replica, node 0's first."""
    if group := manifests(model).get(("LeaderWorkerSet", "pronk-nodes")):
        templates = group["spec"]["leaderWorkerTemplate"]
        return [templates["leaderTemplate"], *[templates["workerTemplate"]] * (templates["size"] - 1)]
    return [manifests(model)["Deployment", "pronk"]["spec"]["template"]]


def built_in(model):
    """Its resources of Kubernetes' own kinds, and the parts of its custom ones that are, each wrapped as one."""
    resources = manifests(model)
    found = [each for each in resources.values() if each["kind"] not in CUSTOM]
    scaler = resources["ScaledObject", "pronk"]
    metadata, target = scaler["metadata"], {"scaleTargetRef": scaler["spec"]["scaleTargetRef"], "maxReplicas": 2}
    spec = target | scaler["spec"]["advanced"]["horizontalPodAutoscalerConfig"]
    found.append(
        {"apiVersion": "autoscaling/v2", "kind": "HorizontalPodAutoscaler", "metadata": metadata, "spec": spec}
    )
    for rank, pod in enumerate(server_pods(model)):
        named = pod["metadata"] | metadata | {"name": f"node-{rank}"}
        found.append({"apiVersion": "v1", "kind": "Pod", "metadata": named, "spec": pod["spec"]})
    return found
