"""One model on several `pronk serve` commands, which meet on loopback."""

import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import psutil
import pytest
from msgspec.structs import replace

from pronk_engine import Engine, EngineConfig, StartupError
from pronk_engine.nodes import rendezvous
from pronk_engine.nodes.rendezvous import Host, join
from pronk_engine.runner import loading
from tests.engine.checkpoints import load_reference, random_tokens, reference_logprobs, tiny_glm, write_checkpoint
from tests.engine.in_process import make_runner
from tests.server.client import COMPLETIONS, eventually
from tests.server.process import all_ended, begun_stream, free_port, pronk_process, pronk_serve


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("glm"), tiny_glm(layers=4, max_position_embeddings=2**16))


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def config(model, port):
    return EngineConfig(str(model), tensor_parallel_size=6, nnodes=3, master_port=port)


@pytest.fixture
def host(config):
    with closing(Host(config)) as host:
        yield host


@contextmanager
def two_nodes(folder, model, port, *flags):
    """Node 1 starts first. Yields node 0's server, node 1's process and log, and every process that they started."""
    flags, log = ("--nnodes", "2", "--master-port", str(port), *flags), folder / "node1"
    with (
        pronk_process(log, model, *flags, "--node-rank", "1", "--headless") as node,
        pronk_serve(folder, model, *flags) as server,
    ):
        server.wait_until_ready()
        yield server, node, log, [*psutil.Process(server.process.pid).children(), *psutil.Process(node.pid).children()]


def test_two_nodes_equal_transformers_and_drain_together(tmp_path, model, port):
    prompt = random_tokens(530, seed=3)  # enough to be split among the ranks
    flags = "-tp", "4", "--enable-expert-parallel", "--shutdown-timeout", "200"
    with two_nodes(tmp_path, model, port, *flags) as (server, node, log, children):
        fields = {"echo": True, "logprobs": 0, "ignore_eos": True, "return_token_ids": True, "max_tokens": 4}
        (choice,) = server.http.post(COMPLETIONS, json=fields | {"prompt": prompt, "temperature": 0}).json()["choices"]
        listening = {
            connection.laddr.ip
            for process in (psutil.Process(server.process.pid), psutil.Process(node.pid), *children)
            for connection in process.net_connections()
            if connection.status == psutil.CONN_LISTEN
        }

        with begun_stream(server, 30) as events:
            node.terminate()
            server.process.terminate()
            assert list(events)[29:] == ["[DONE]"]

        assert (server.process.wait(60), node.wait(60)) == (0, 0)
    expected = reference_logprobs(load_reference(model), prompt + choice["token_ids"]).tolist()
    assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(expected, abs=1e-3)
    assert listening == {"127.0.0.1"}
    assert len(children) == 5 and all_ended(children)
    assert "Traceback" not in server.log.read_text() + log.read_text()


@pytest.mark.slow
def test_when_a_node_dies_requests_fail_and_no_process_is_left(tmp_path, model, port):
    with two_nodes(tmp_path, model, port, "-tp", "2") as (server, node, _, children):
        with begun_stream(server, 60_000) as events:
            node.send_signal(signal.SIGKILL)
            *_, last = events

        assert json.loads(last)["error"]["code"] == "engine_failed"
        assert server.process.wait(60) == 1
        assert all_ended(children)
    assert server.log.read_text().splitlines()[-1].startswith("error: The engine failed: Node 1 has gone")


@pytest.mark.slow
def test_a_node_that_cannot_load_ends_the_start_of_all_with_its_reason(tmp_path, model, port):
    flags, log = ("--nnodes", "2", "-tp", "2", "--master-port", str(port)), tmp_path / "node1"
    with (
        pronk_serve(tmp_path, model, *flags) as server,
        pronk_process(log, tmp_path / "absent", *flags, "--node-rank", "1") as node,
    ):
        assert (server.process.wait(300), node.wait(60)) == (1, 1)

    assert log.read_text().splitlines()[-1].startswith("error: There is no folder")
    assert server.log.read_text().splitlines()[-1].startswith("error: Node 1 stopped: There is no folder")


def test_nodes_join_in_any_order_past_strangers_and_refusals(config, host):
    nodes = {}
    with pytest.raises(StartupError, match="--max-model-len, which is 64 here and None on node 0"):
        join(replace(config, node_rank=1, max_model_len=64))
    with socket.create_connection(host._listener.getsockname()) as stranger:
        stranger.sendall(b"GET /health HTTP/1.1\r\nHost: pronk\r\n\r\n")
    socket.create_connection(host._listener.getsockname()).close()
    last = join(replace(config, node_rank=2, model="elsewhere", seed=1))
    with pytest.raises(StartupError, match="Node 2 has joined already"):
        join(replace(config, node_rank=2))
    assert eventually(lambda: host.admit(nodes.__setitem__) or host.missing == [1])

    first = join(replace(config, node_rank=1))
    while host.missing:
        host.admit(nodes.__setitem__)

    ours = [nodes[1], nodes[2], *host.links]
    theirs = [first.connection, last.connection, *first.links, *last.links]
    assert [end.getpeername() for end in ours] == [end.getsockname() for end in theirs]


def test_a_node_waits_for_node_0_but_neither_waits_for_ever(config, monkeypatch, caplog):
    monkeypatch.setattr(rendezvous, "JOIN_SECONDS", 120)
    with ThreadPoolExecutor() as pool, caplog.at_level("INFO", "pronk_engine"):
        joining = pool.submit(join, replace(config, node_rank=1))
        assert eventually(lambda: "Waiting for node 0" in caplog.text)
        with closing(Host(config)) as host:
            assert len(joining.result().links) == 2
            assert eventually(lambda: host.admit(lambda *_: None) or host.missing == [2])

            monkeypatch.setattr(rendezvous, "JOIN_SECONDS", 0)
            with pytest.raises(StartupError, match="for node 2 to join"):
                host.admit(lambda *_: None)
    with pytest.raises(StartupError, match=r"for node 0 at .*refused"):
        join(replace(config, node_rank=1))


def test_a_node_that_could_not_call_may_try_again(config, host, monkeypatch):
    def firewall(address, timeout, connect=socket.create_connection):
        if address[1] != config.master_port:
            raise TimeoutError("timed out")
        return connect(address, timeout)

    with monkeypatch.context() as patch, pytest.raises(StartupError, match="all TCP ports"):
        patch.setattr(socket, "create_connection", firewall)
        join(replace(config, node_rank=1))

    assert len(join(replace(config, node_rank=1)).links) == 2


def test_a_master_port_that_never_answers_is_an_error(config, monkeypatch):
    monkeypatch.setattr(rendezvous, "SILENCE_SECONDS", 0.5)

    with socket.create_server(("127.0.0.1", config.master_port)), pytest.raises(StartupError, match="no answer"):
        join(replace(config, node_rank=1))

    assert eventually(lambda: "join" not in [thread.name for thread in threading.enumerate()])


@pytest.mark.slow
def test_an_error_around_node_0s_engine_fails_the_others(tmp_path, model, port):
    flags, log = ("--nnodes", "2", "-tp", "2", "--master-port", str(port), "--node-rank", "1"), tmp_path / "log"
    config = EngineConfig(str(model), "cpu", tensor_parallel_size=2, nnodes=2, master_port=port)
    with pronk_process(log, model, *flags) as node:
        with pytest.raises(RuntimeError, match="A mistake"), Engine(config) as engine:
            raise RuntimeError("A mistake.")

        assert (node.wait(60), engine.failure) == (1, None)
    assert log.read_text().splitlines()[-1] == "error: Node 0 stopped: A mistake."


@pytest.mark.parametrize("fact", ["the device", "config.json", "the weights"])
def test_a_rank_that_differs_from_another_nodes_is_refused(fact, model, host, port, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "join_group", lambda config, rank, *_: loading.Group(rank, 2))
    options = {"tensor_parallel_size": 2, "nnodes": 2, "master_port": port, "rendezvous": host.address}
    raw, weights = json.loads((model / "config.json").read_text()), (model / "model.safetensors").read_bytes()
    raw["text_config"]["swiglu_limit"] += fact == "config.json"
    (tmp_path / "config.json").write_text(json.dumps(raw))
    (tmp_path / "model.safetensors").write_bytes(weights[:-2] + bytes(2) if fact == "the weights" else weights)
    make_runner(model, **options)

    with pytest.raises(StartupError, match=f"{fact}, which is .* on node 1 and .* on node 0"):
        make_runner(tmp_path, 1, node_rank=1, dtype="bfloat16" if fact == "the device" else "auto", **options)


def test_what_node_0_cannot_be_is_refused_by_flag(config, host):
    with pytest.raises(StartupError, match=r"already in use.*--master-port"):
        Engine(config)
    with pytest.raises(StartupError, match="--master-addr must be the address"):
        Engine(replace(config, master_addr="0.0.0.0"))
    with pytest.raises(StartupError, match="--node-rank"):
        Engine(replace(config, node_rank=1))
