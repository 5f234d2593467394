"""`pronk serve` on two ranks, in the surroundings of a bare container, and what goes wrong there."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import torch

from pronk_engine import EngineConfig, StartupError
from pronk_engine.runner.device import HOPPER, claim_device
from tests.engine.test_engine import TINY_LLAMA, running
from tests.server.client import COMPLETIONS, eventually
from tests.server.process import all_ended, begun_stream, pronk_serve

UID, STEP_TIMEOUT = 54321, 5
CONFINE = f'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec unshare --map-user={UID} --map-group={UID} "$@"'
NAMESPACES = ["unshare", "--map-root-user", "--mount", "sh", "-c", CONFINE, "sh"]
USE_CACHES = """
import getpass, pronk_engine
from huggingface_hub import constants, get_token
from triton.runtime.cache import get_cache_manager
print(getpass.getuser(), get_token(), constants.HF_HUB_CACHE, get_cache_manager("00").put(b"", "kernel"))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("container")
    (folder / "config.json").write_text(json.dumps(TINY_LLAMA))
    (folder / "home").mkdir(mode=0)
    yield folder
    (folder / "home").chmod(0o700)


@pytest.fixture(scope="module")
def container(folder):
    """The start of a command that runs the rest with 64 MB of /dev/shm, no account and no home. Empty if none can."""
    if subprocess.run(["env", *NAMESPACES, "true"], capture_output=True).returncode:
        return []
    variables = {"PATH": os.environ["PATH"], "HOME": folder / "home", "TMPDIR": folder, "OMP_NUM_THREADS": 1}
    variables |= {"PRONK_PORT": "tcp://127.0.0.1:8000", "PRONK_SERVICE_HOST": "127.0.0.1", "PRONK_SERVICE_PORT": 8000}
    return ["env", "-i", *(f"{name}={value}" for name, value in variables.items()), *NAMESPACES]


@pytest.fixture(scope="module")
def server(folder, container):
    flags = f"--load-format dummy -tp 2 --max-model-len 32K --max-num-seqs 128 --step-timeout {STEP_TIMEOUT}"
    with pronk_serve(folder, folder, *flags.split(), prefix=container) as server:
        yield server.wait_until_ready()


def test_it_serves_with_little_shared_memory_no_account_no_home_and_a_services_variables(server, container, folder):
    if not container:
        pytest.skip("needs `unshare`, and the right to make user and mount namespaces")
    caches = folder / f"pronk-cache-{UID}"

    used = subprocess.run([*container, sys.executable, "-c", USE_CACHES], capture_output=True, text=True)

    assert server.complete([5], max_tokens=3, extra_body={"ignore_eos": True}).usage.completion_tokens == 3
    assert server.log.read_text().count(f"go to {caches}/") == 2
    assert used.stdout.startswith(f"uid{UID} None {caches}/huggingface/hub {caches}/triton/"), used.stderr


def test_gpu_ranks_with_little_shared_memory_are_refused_and_told_how_much_to_give(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: HOPPER)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=64 * 2**20))

    with pytest.raises(StartupError, match=r"/dev/shm has 64 MiB free.* Give it 1 GiB: --shm-size 1g"):
        claim_device(EngineConfig("any", tensor_parallel_size=2), 0)


@pytest.mark.slow
def test_a_client_that_stops_reading_is_cut_off_at_a_bounded_cost_and_holds_up_nobody(server):
    http = psutil.Process(server.process.pid)
    before = most = http.memory_info().rss
    body = {"prompt": [5], "n": 120, "logprobs": 20, "max_tokens": 30_000, "ignore_eos": True, "stream": True}

    with server.http.stream("POST", COMPLETIONS, json=body) as unread:
        assert eventually(lambda: server.load()[0] == 120)
        while server.load() != (0, 0, 0):
            assert server.complete([6], max_tokens=1).usage.completion_tokens == 1
            most = max(most, http.memory_info().rss)
            assert most - before < 64 * 2**20
        *_, last = filter(None, unread.iter_lines())

    assert json.loads(last.removeprefix("data: "))["error"]["code"] == "slow_client"


def test_a_frozen_rank_fails_requests_and_health_and_ends_every_process(server):
    """This ends the server, so it comes last."""
    children = psutil.Process(server.process.pid).children()
    with begun_stream(server, 30_000) as events, ThreadPoolExecutor() as pool:
        whole = pool.submit(
            server.http.post, COMPLETIONS, json={"prompt": [5], "max_tokens": 30_000, "ignore_eos": True}
        )
        assert eventually(lambda: server.load()[0] == 2)

        running("runner.rank", children)[-1].suspend()
        frozen_at = time.monotonic()
        assert eventually(lambda: server.http.get("/health").status_code == 503)
        *_, last = events

    assert STEP_TIMEOUT - 1 < time.monotonic() - frozen_at < STEP_TIMEOUT + 15
    assert (whole.result().status_code, whole.result().text) == (503, last)
    assert f"stuck for {STEP_TIMEOUT} s" in json.loads(last)["error"]["message"]
    assert server.process.wait(60) == 1
    assert len(children) == 3 and all_ended(children)
