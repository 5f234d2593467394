"""The verdict on a custom collective, with ranks as threads and plain functions on trial."""

import json
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from pronk_engine.errors import EngineError
from pronk_engine.parallel import symmetric, trial
from pronk_engine.parallel.custom import Custom
from pronk_engine.parallel.trial import Trial, judge
from tests.engine.checkpoints import tiny_glm
from tests.engine.in_process import InProcess, ThreadGroup


class AgreeingGroup(ThreadGroup):
    def minimum(self, value):
        return int(min(self.exchange(torch.tensor(value))))


def verdicts(monkeypatch, custom, opening=lambda rank, connect: connect, micros=lambda rank, size: 1):
    """`custom(rank, sum, patience)` gives the collective's result, which takes `micros` where NCCL takes 5."""
    board, barrier, local = [None] * 2, threading.Barrier(2, timeout=10), threading.local()
    monkeypatch.setattr(trial, "nanoseconds", lambda run: 1000 * (micros(local.rank, len(run())) if run.args[0] else 5))

    def on_rank(rank):
        group, local.rank = AgreeingGroup(rank, board, barrier), rank

        def draw(size):
            total = group.all_reduce(torch.randn(size, 8))
            return lambda connect: custom(rank, total, connect.args[1]) if connect else total

        return judge(Trial("It", [1, 4, 16], lambda connect: opening(rank, connect), draw), group, "cpu", timed=True)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(on_rank, range(2)))


def test_it_is_used_at_the_sizes_where_its_slowest_rank_is_faster(monkeypatch):
    for custom, note in verdicts(monkeypatch, lambda _, x, __: x * 1.004, micros=lambda rank, size: 1 + rank * size):
        assert [custom.at(tokens) is not None for tokens in (1, 2, 4, 17)] == [True, False, False, False]
        assert note[1].endswith("faster than NCCL. By tokens, its µs/NCCL's: 1: 2/5; 4: 5/5; 16: 17/5")


def test_a_slower_one_is_not_used(monkeypatch):
    for custom, note in verdicts(monkeypatch, lambda _, x, __: x, micros=lambda rank, size: 6):
        assert custom is None
        assert "not used, as it is slower" in note[1]


@pytest.mark.parametrize("factor", [0.9, torch.nan])
def test_one_wrong_row_on_one_rank_rules_it_out_on_all(factor, monkeypatch):
    def custom(rank, x, _):
        return torch.cat([x[:-1], x[-1:] * factor]) if rank == 1 and len(x) == 16 else x

    want = None, (logging.WARNING, "It is not used: at a batch of 16, its result differs from NCCL's.")
    assert verdicts(monkeypatch, custom) == [want, want]


def test_a_wait_that_gave_up_rules_it_out(monkeypatch):
    for custom, note in verdicts(monkeypatch, lambda rank, x, patience: (patience.mul_(rank), x)[1]):
        assert custom is None
        assert "waited in vain" in note[1]


def test_a_rank_without_symmetric_memory_keeps_the_others_from_waiting_for_it(monkeypatch):
    def empty(size, **options):
        if size == 17:
            raise RuntimeError("no driver support\nand a long trace")
        return torch.empty(size, **options)

    monkeypatch.setattr(symmetric.symmetric, "empty", empty)

    assert [(custom, line) for custom, (_, line) in verdicts(monkeypatch, None, lambda rank, c: c(16 + rank))] == [
        (None, "It is not used, as it is unavailable: another rank has no symmetric memory"),
        (None, "It is not used, as it is unavailable: no driver support"),
    ]


def test_a_step_in_which_a_wait_gave_up_fails(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(tiny_glm()))
    engine, patience = InProcess(tmp_path, load_format="dummy", num_gpu_blocks_override=4), torch.tensor([1])
    engine.runner.group.mega_moe = Custom("MegaMoE", None, patience, [], [])
    engine.generate([[5, 6]], 1)
    patience.zero_()

    with pytest.raises(EngineError, match="MegaMoE gave up waiting"):
        engine.generate([[5, 6]], 1)
