"""Each model's manifests, as Kustomize builds them."""

import json
import re

import kubernetes_validate
import pytest
from msgspec.structs import replace

from tests.deploy import dockerfile
from tests.deploy.tools import CUSTOM, MODELS, ROOT, built_in, manifests, server_pods

OLDEST_KUBERNETES = "1.31"

pytestmark = pytest.mark.parametrize("model", MODELS)

_validated = set()  # most resources are the same for every model, and each check loads a megabyte of schemas


def test_resources_fit_their_schemas(model):
    for resource in built_in(model):
        key = json.dumps(resource | {"metadata": resource["metadata"] | {"namespace": None}})
        if key not in _validated:
            assert kubernetes_validate.validate(resource, OLDEST_KUBERNETES, strict=True) == OLDEST_KUBERNETES
            _validated.add(key)
    for (kind, _), resource in manifests(model).items():
        if kind in CUSTOM:
            assert_shape(resource, CUSTOM[kind] | {"kind": kind, "metadata": {"name": "str", "namespace": "str"}}, kind)


def assert_shape(value, shape, where):
    if isinstance(shape, dict):
        assert isinstance(value, dict) and value.keys() <= shape.keys(), where
        for key in value:
            assert_shape(value[key], shape[key], f"{where}.{key}")
    elif isinstance(shape, list):
        assert isinstance(value, list), where
        for item in value:
            assert_shape(item, shape[0], where)
    else:
        assert type(value).__name__ == shape or value in shape.split("|"), where


def test_each_node_starts_with_a_rank_for_each_gpu_and_time_to_drain(model, start):
    pods, nodes = [pod["spec"] for pod in server_pods(model)], []
    for rank, pod in enumerate(pods):
        [container] = pod["containers"]
        # What a LeaderWorkerSet adds, and then what the pod asks for.
        group = {"LWS_GROUP_SIZE": str(len(pods)), "LWS_WORKER_INDEX": str(rank), "LWS_LEADER_ADDRESS": "a-0.a.b"}
        variables = (group if len(pods) > 1 else {}) | {
            each["name"]: each["valueFrom"].get("secretKeyRef", {}).get("key", "127.0.0.2") for each in container["env"]
        }
        arguments = [re.sub(r"\$\((\w+)\)", r"{\1}", word).format_map(variables) for word in container["args"]]
        nodes.append(start("gpu", arguments, variables))
    config, options = nodes[0].config, nodes[0].options

    assert f"`{config.model}`" in (ROOT / "docs/models.md").read_text()
    assert (config.device, config.nnodes, options.api_keys) == ("cuda", len(pods), ("api-key",))
    for rank, (pod, node) in enumerate(zip(pods, nodes, strict=True)):
        [container] = pod["containers"]
        assert node.config == (replace(config, node_rank=rank, master_addr="a-0.a.b") if rank else config)
        assert container["resources"]["limits"]["nvidia.com/gpu"] * len(pods) == config.tensor_parallel_size
        sleep = container["lifecycle"]["preStop"]["sleep"]["seconds"]
        assert pod["terminationGracePeriodSeconds"] >= sleep + options.shutdown_timeout + 15


def test_pods_can_write_where_the_image_does(model):
    for pod in server_pods(model):
        volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
        mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in pod["spec"]["containers"][0]["volumeMounts"]}

        # At these very paths: a runtime covers a VOLUME with a new folder unless something is mounted there.
        for path in dict(dockerfile.steps("gpu"))["VOLUME"].split():
            claim = manifests(model)["PersistentVolumeClaim", mounts[path]["persistentVolumeClaim"]["claimName"]]
            assert claim["spec"]["resources"]["requests"]["storage"]
        assert mounts["/dev/shm"]["emptyDir"]["medium"] == "Memory"
        assert "/tmp" in mounts


def test_only_node_0_is_probed_scraped_and_routed_to(model):
    resources, (leader, *workers) = manifests(model), server_pods(model)
    picker = resources["Deployment", "picker"]["spec"]["template"]

    def selected(kind, name="pronk"):
        selector = resources[kind, name]["spec"]["selector"]
        labels = selector.get("matchLabels", selector)
        return [pod for pod in (leader, *workers, picker) if labels.items() <= pod["metadata"]["labels"].items()]

    def probes(pod):
        return [probe for key, probe in pod["spec"]["containers"][0].items() if key.endswith("Probe")]

    assert selected("Service") == selected("InferencePool") == selected("PodMonitor") == [leader]
    assert selected("PodDisruptionBudget") == [leader, *workers]
    assert [probe["httpGet"] for probe in probes(leader)] == [{"path": "/health", "port": "http"}] * 3
    assert not any(map(probes, workers))
    pool, [port] = resources["InferencePool", "pronk"]["spec"], leader["spec"]["containers"][0]["ports"]
    assert pool["targetPorts"][0]["number"] == port["containerPort"] == int(dict(dockerfile.steps("gpu"))["EXPOSE"])
    assert selected("Service", pool["endpointPickerRef"]["name"]) == [picker]


def test_scaling_and_routing_stay_in_the_models_namespace(model):
    resources = manifests(model)
    [namespace] = (name for kind, name in resources if kind == "Namespace")
    scaler, route = resources["ScaledObject", "pronk"]["spec"], resources["HTTPRoute", "pronk"]["spec"]
    workloads = [key for key in resources if key[0] in ("Deployment", "LeaderWorkerSet") and key[1] != "picker"]

    assert {each["metadata"].get("namespace") for each in resources.values() if each["kind"] != "Namespace"} == {
        namespace
    }
    assert workloads == [(scaler["scaleTargetRef"]["kind"], scaler["scaleTargetRef"]["name"])]
    assert all(f'{{namespace="{namespace}"}}' in trigger["metadata"]["query"] for trigger in scaler["triggers"])
    assert route["hostnames"] == [f"{namespace}.example.com"]
    assert [(backend["kind"], backend["name"]) in resources for backend in route["rules"][0]["backendRefs"]] == [True]
