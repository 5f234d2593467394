"""A real kube-apiserver, with no nodes behind it, checks what no schema can: references, names and pod security."""

import ssl

import httpx
import pytest

from tests.deploy.tools import MODELS, built_in, free_address, run, running
from tests.server.client import eventually

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    folder, store, peers, address = tmp_path_factory.mktemp("api"), *(free_address() for _ in range(3))
    run("openssl", "genrsa", "-out", key := folder / "key")
    (folder / "tokens").write_text("secret,tester,1,system:masters\n")
    etcd = [f"--data-dir={folder}/etcd", f"--listen-peer-urls=http://{peers}"]
    etcd += [f"--listen-client-urls=http://{store}", f"--advertise-client-urls=http://{store}"]
    server = [f"--etcd-servers=http://{store}", f"--cert-dir={folder}", f"--token-auth-file={folder}/tokens"]
    server += ["--bind-address=127.0.0.1", f"--secure-port={address.partition(':')[2]}", "--authorization-mode=RBAC"]
    server += [f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"]
    # With no controllers, a namespace gets no default account.
    server += ["--service-account-issuer=test", "--disable-admission-plugins=ServiceAccount"]
    server += ["--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"]
    options = {"base_url": f"https://{address}", "headers": {"Authorization": "Bearer secret"}, "trust_env": False}
    with running(folder / "etcd.log", "etcd", *etcd), running(log := folder / "log", "kube-apiserver", *server):
        assert eventually(lambda: "Serving securely" in log.read_text()), log.read_text()
        with httpx.Client(verify=ssl.create_default_context(cafile=folder / "apiserver.crt"), **options) as api:
            assert eventually(lambda: api.get("/readyz").is_success), log.read_text()
            yield api


@pytest.mark.parametrize("model", MODELS)
def test_it_admits_every_resource_under_restricted_pod_security(api, model):
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    namespace = {"metadata": {"generateName": "test-", "labels": labels}}
    name = api.post("/api/v1/namespaces", json=namespace).raise_for_status().json()["metadata"]["name"]

    for resource in built_in(model):
        version, kind = resource["apiVersion"], resource["kind"]
        path = f"/apis/{version}" if "/" in version else f"/api/{version}"
        about = next(each for each in api.get(path).json()["resources"] if each["kind"] == kind)
        if about["namespaced"]:
            path += f"/namespaces/{name}"
            resource = resource | {"metadata": resource["metadata"] | {"namespace": name}}
        reply = api.post(f"{path}/{about['name']}?dryRun=All&fieldValidation=Strict", json=resource)
        assert reply.status_code == 201, reply.text
        assert "warning" not in reply.headers, kind
