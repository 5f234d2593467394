"""Carries out both targets' steps, and runs what they leave. Debian with conda-forge's Python stands for the base."""

import os
import re
import shutil
import ssl
import subprocess
from functools import cache

import psutil
import pytest

from tests.deploy import dockerfile
from tests.deploy.tools import DEPLOY, program, run, running, small_model
from tests.server.client import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2400)]

STRANGER = "12345:12345"  # who has no account, and so no home

# Sends SIGTERM in the middle of a stream, and prints the rest of it.
CLIENT = """
import http.client, json, os, signal, sys
connection = http.client.HTTPConnection("127.0.0.1", 8000)
body = json.dumps({"prompt": [5, 6], "max_tokens": 300, "ignore_eos": True, "stream": True})
connection.request("POST", "/v1/completions", body, {"Authorization": "Bearer secret"})
reply = connection.getresponse()
assert reply.status == 200 and reply.readline().startswith(b"data: ")
os.kill(int(sys.argv[1]), signal.SIGTERM)
print(reply.read().decode())
"""

# Builds Triton's own C module. An empty library stands for the GPU's driver.
COMPILE = """
import ctypes, os, subprocess
from triton.backends.nvidia import driver
from triton.runtime import build
ctypes.CDLL("libibverbs.so.1")
subprocess.check_call("gcc -shared -o /tmp/libcuda.so.1 -x c /dev/null".split())
source, cache = os.path.join(driver.dirname, "driver.c"), os.environ["TRITON_CACHE_DIR"]
print(build._build("cuda_utils", source, cache, ["/tmp"], driver.include_dirs, driver.libraries, []))
"""


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    for name in "debootstrap", "micromamba", "ip":
        program(name)
    if os.geteuid():
        pytest.skip("chroot needs root")
    folder = tmp_path_factory.mktemp("images")
    run("debootstrap", "--variant=minbase", "bookworm", debian := folder / "debian")
    (debian / "dev/shm").chmod(0o1777)
    # So that pip finds packages where this machine's does.
    shutil.copy("/etc/hosts", debian / "etc")
    shutil.copy(ssl.get_default_verify_paths().cafile, debian / "etc/trusted.pem")
    (debian / "etc/pip.conf").write_text("[global]\ncert = /etc/trusted.pem\nfind-links = /srv\n")
    if os.path.isdir(wheels := os.getenv("PIP_FIND_LINKS", "")):
        shutil.copytree(wheels, debian / "srv", dirs_exist_ok=True)

    @cache
    def base_for(python):
        run("cp", "-a", debian, base := folder / python)
        shutil.rmtree(base / "usr/local")
        options = "--yes", "--always-copy", "--relocate-prefix=/usr/local", "--channel=conda-forge"
        run("micromamba", "create", *options, f"--prefix={base}/usr/local", f"python={python}", "pip")
        return base

    @cache
    def build(target):
        [torch] = re.findall(r"^torch==(.*)", (DEPLOY / f"requirements-{target}.txt").read_text(), re.MULTILINE)
        if torch not in run("python", "-m", "pip", "index", "versions", "torch"):
            pytest.skip(f"pip cannot find torch {torch}: set PIP_EXTRA_INDEX_URL to the Dockerfile's TORCH_INDEX")
        (folder / target).mkdir()
        return dockerfile.build(
            target, folder / target, base_for, {"TORCH_INDEX": os.getenv("PIP_EXTRA_INDEX_URL", "")}
        )

    yield build
    shutil.rmtree(folder)  # over 10 GB


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_the_entry_point_serves_a_stranger_and_drains_on_sigterm(build, target, tmp_path):
    image, log = build(target), tmp_path / "log"
    small_model(image.root / "model")
    flags = "--load-format=dummy", "--device=cpu", "--tensor-parallel-size=2", "--shutdown-timeout=300"
    words = *dockerfile.command(target, "ENTRYPOINT"), "/model", *flags
    server = image.enter(STRANGER, "PRONK_API_KEY=secret", "OMP_NUM_THREADS=1", *words)
    # As in a container, the entry point is process 1, on a network of its own.
    namespaces = "--net", "--pid", "--fork", f"--mount-proc={image.root}/proc"

    with running(log, "unshare", *namespaces, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *server) as outer:

        def beside(*words):
            return ["nsenter", f"--target={outer.pid}", "--net", *image.enter(STRANGER, *words)]

        def healthy():
            assert outer.poll() is None, log.read_text()
            check = beside(*dockerfile.command(target, "HEALTHCHECK"))
            return subprocess.run(check, capture_output=True).returncode == 0

        assert eventually(lambda: outer.poll() is not None or "answers 503" in log.read_text(), 180)
        assert not healthy()
        assert eventually(healthy, 180), log.read_text()
        [first] = psutil.Process(outer.pid).children()
        rest = run(*beside("python", "-c", CLIENT, first.pid))
        assert rest.count("data: {") == 299
        assert rest.rstrip().endswith("data: [DONE]")
        assert outer.wait(30) == 0, log.read_text()


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_any_user_can_fill_the_volumes(build, target):
    image, settings = build(target), dict(dockerfile.steps(target))
    caches = [image.environment[name] for name in ("HF_HOME", "TRITON_CACHE_DIR")]
    assert caches == settings["VOLUME"].split()
    for user in settings["USER"], STRANGER:
        run(*image.enter(user, "touch", *(f"{cache}/{user}" for cache in caches)))
    assert run(*image.enter(settings["USER"], "id", "-un")) == "pronk\n"


def test_triton_has_a_compiler_and_headers(build):
    assert run(*build("gpu").enter(STRANGER, "python", "-c", COMPILE)).startswith("/cache/kernels/cuda_utils.")
