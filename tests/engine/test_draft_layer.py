"""The draft layers against plain torch versions, on steps that are written by hand. And their loading."""

import json
from itertools import count

import pytest

from pronk_engine import EngineConfig, SamplingParams, StartupError
from pronk_engine.models.release import Release
from pronk_engine.parallel import share
from pronk_engine.parallel.group import Group
from pronk_engine.runner.loading import size_up
from pronk_engine.step import Admission, Chunk, Step
from tests import releases
from tests.engine.checkpoints import (
    random_tokens,
    tiny_deepseek,
    tiny_glm,
    tiny_minimax,
    write_checkpoint,
    write_drafting_twin,
    write_mtp_twin,
)
from tests.engine.draft_reference import DraftReference, DraftSpy, StreamsReference
from tests.engine.in_process import ThreadRanks, make_runner
from tests.engine.test_loading import H200, Table, release_files

VOCAB, PAGE, SNAPSHOT = 511, 16, 4


@pytest.fixture(scope="module", params=["glm", "deepseek"])
def plain(request, tmp_path_factory):
    raw = tiny_glm(layers=4) if request.param == "glm" else tiny_deepseek(ratios=(4, 128), n_routed_experts=4)
    return write_checkpoint(tmp_path_factory.mktemp("plain") / request.param, raw)


@pytest.fixture(scope="module")
def folder(plain, tmp_path_factory):
    write = write_drafting_twin if plain.name == "glm" else write_mtp_twin
    return write(plain, tmp_path_factory.mktemp("drafting") / plain.name)


@pytest.fixture(scope="module")
def reference(folder):
    return (DraftReference if folder.name == "glm" else StreamsReference)(folder)


class Sequence:
    """A greedy request. Its methods give a chunk for the next step, and masks that decide which drafts it draws."""

    def __init__(self, slot, prompt, pages, computed):
        self.slot, self.tokens, self.pages, self.computed = slot, list(prompt), pages, computed
        self.pages_sent, self.drafts, self.logprobs = 0, [], []

    def read(self, count, **snapshot):
        end = self.computed + count
        following = {"following": self.tokens[end]} if end < len(self.tokens) else {}
        return self, self._chunk(count, self.tokens[self.computed : end], not following, **following, **snapshot), []

    def check(self, drafts, accepted, **snapshot):
        wanted = [*self.drafts[:accepted], *((wrong + 1) % VOCAB for wrong in self.drafts[accepted:drafts][:1])]
        masks = [(1 << token).to_bytes(64, "little") for token in wanted]
        return self, self._chunk(1 + drafts, [], True, drafts=drafts, **snapshot), masks

    def _chunk(self, count, tokens, sample, **more):
        sent, self.pages_sent = self.pages_sent, max(self.pages_sent, -(-(self.computed + count) // PAGE))
        return Chunk(self.slot, self.computed, count, tokens, self.pages[sent : self.pages_sent], sample, **more)


class Driver:
    def __init__(self, folder, reference, ranks=1):
        options = {"num_speculative_tokens": 3, "max_num_seqs": 3, "num_gpu_blocks_override": 40}
        self.runner = make_runner(folder, **options) if ranks == 1 else ThreadRanks(folder, ranks, **options)
        self.reference, self.spy, self.pages, self.admissions = reference, DraftSpy(self.runner), count(1), []

    def admit(self, slot, prompt, shared=()):
        """With `shared` pages, it starts from the snapshot."""
        sampling = SamplingParams(temperature=0, seed=slot, logprobs=0)
        self.admissions.append(Admission(slot, sampling, len(prompt), [], SNAPSHOT if shared else 0))
        return Sequence(slot, prompt, [*shared, *(next(self.pages) for _ in range(10))], len(shared) * PAGE)

    def step(self, *parts, drafts=3):
        sequences, chunks, masks = zip(*parts, strict=True)
        step, self.admissions = Step(self.admissions, list(chunks), masked=True, drafts=drafts), []
        result = self.runner.launch(step, lambda: {index: own for index, own in enumerate(masks) if own})()
        for index, (sequence, chunk) in enumerate(zip(sequences, chunks, strict=True)):
            drawn = result.tokens.get(index, [])
            assert drawn[:-1] == sequence.drafts[: len(drawn[:-1])]
            sequence.tokens += drawn
            sequence.logprobs += [entry.logprob for entry in result.logprobs.get(index, [])]
            sequence.computed = len(sequence.tokens) - 1 if drawn else chunk.start + chunk.count
            sequence.drafts = result.drafts.get(index, [])

    def verify(self, sequence):
        """Compares the drafts' logits and the model's log-probabilities. Returns the lengths that it drafted at."""
        rounds = self.spy.take(sequence.slot)
        want = self.reference.logprobs(sequence.tokens, len(sequence.logprobs))
        assert self.reference.errors(sequence.tokens, rounds).abs().max() < 1e-3
        assert sequence.logprobs == pytest.approx(want, abs=1e-3)
        assert all(each.drafts == [row[:VOCAB].argmax() for row in each.logits] for each in rounds)
        assert sequence.drafts == rounds[-1].drafts
        return [each.known for each in rounds]


@pytest.mark.parametrize("ranks", [1, 2])
def test_drafts_after_uneven_chunks_and_checks_that_accept_all_some_and_none(folder, reference, ranks):
    driver = Driver(folder, reference, ranks)
    # Selection drops pools from position 35 on. One gets there in its prompt, and the other within a check.
    long, short = driver.admit(1, random_tokens(70)), driver.admit(2, random_tokens(1, seed=1))

    driver.step(long.read(1))
    driver.step(long.read(22), short.read(1))
    for size, accepted in zip((1, 2, 13, 31), (3, 0, 3, 2), strict=True):
        driver.step(short.check(3, accepted), long.read(size))
    for accepted in 3, 3, 0, 0, 1, 2, 3, 1, 0, 2:
        driver.step(long.check(3, accepted), short.check(3, 3 - accepted // 2))

    assert driver.verify(long) == [2, 24, 25, 27, 40, 71, 75, 79, 80, 81, 83, 86, 90, 92, 93, 96]
    assert driver.verify(short) == [2, 6, 7, 11, 14, 17, 20, 24, 28, 32, 35, 38, 42, 46, 49]


def test_drafts_after_steps_that_drafted_or_checked_fewer_or_nothing(folder, reference):
    driver = Driver(folder, reference)
    sequence = driver.admit(1, random_tokens(40))

    driver.step(sequence.read(19), drafts=0)
    driver.step(sequence.read(21), drafts=0)
    for checked, accepted, drafts in (0, 0, 0), (0, 0, 3), (3, 2, 0), (0, 0, 1), (1, 1, 3), (2, 2, 2), (0, 0, 3):
        driver.step(sequence.check(checked, accepted), drafts=drafts)

    assert driver.verify(sequence) == [43, 47, 49, 52, 53]


@pytest.mark.parametrize("place", [0, 1, 2, 3])
def test_drafts_after_a_hit_on_a_snapshot_from_any_place_in_a_check(folder, reference, place):
    driver = Driver(folder, reference)
    first = driver.admit(1, random_tokens(44 - place))
    driver.step(first.read(len(first.tokens)))
    driver.step(first.check(3, 2))
    driver.step(first.check(3, 3, snapshot_at=48, snapshot_slot=SNAPSHOT))

    second = driver.admit(2, first.tokens[:49] + random_tokens(place, seed=1), first.pages[:3])
    driver.step(first.check(3, 1), second.read(1 + place))
    driver.step(first.check(3, 0), second.check(3, 2))

    assert len(driver.verify(first)) == 5
    assert driver.verify(second) == [50 + place, 53 + place]


def test_drafts_on_two_ranks_that_split_the_tokens_of_prompts_and_checks(folder, reference, monkeypatch):
    monkeypatch.setattr(share, "SPLIT_TOKENS", 8)
    driver = Driver(folder, reference, ranks=2)
    group, scattered = driver.runner.runners[0].group, []
    scatter = group.reduce_scatter
    monkeypatch.setattr(group, "reduce_scatter", lambda x: scattered.append(len(x)) or scatter(x))
    first, second = driver.admit(1, random_tokens(45)), driver.admit(2, random_tokens(60, seed=1))

    driver.step(first.read(45), second.read(18))  # an odd count, so the shares differ
    driver.step(first.check(3, 2), second.read(6))
    driver.step(first.check(3, 1), second.read(36))
    driver.step(first.check(3, 3), second.check(3, 1))

    assert set(scattered) == {64, 10, 40}
    assert driver.verify(first) == [46, 49, 51, 55]
    assert driver.verify(second) == [19, 25, 61, 63]


@pytest.mark.parametrize("raw", [releases.SMOLLM2, tiny_minimax()], ids=["llama", "minimax"])
def test_a_model_that_has_no_draft_layer_is_refused(raw, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(raw))

    with pytest.raises(StartupError, match=r"has no draft \(MTP\) weights.*Leave out --speculative-config"):
        make_runner(tmp_path, num_speculative_tokens=3)


def test_a_checkpoint_without_its_draft_layer_is_refused(plain):
    missing = {"glm": r"layers\.4\.eh_proj", "deepseek": r"mtp\.0\.e_proj"}[plain.name]
    with pytest.raises(StartupError, match=rf"no draft \(MTP\) layer.*{missing}.*--speculative-config"):
        make_runner(plain, num_speculative_tokens=3)


def test_every_tensor_of_the_releases_draft_layer_is_read(pytestconfig):
    files, ranks = release_files(pytestconfig, "glm-5.3-flash"), 4
    table, config, last = Table(files / "tensors.tsv"), EngineConfig("", num_speculative_tokens=3), Group(3, ranks)

    tally = size_up(config, Release.find(str(files)), table, last, H200)

    assert set(table.names) - tally.names == {name for name in table.names if table.split[name] == "skip"}
    for name in filter(lambda name: ".layers.45." in name, table.names):
        (_, shape, part), split = table.pieces[name], table.split[name]
        split = "1" if "eh_proj" in name else split  # which the table leaves whole
        assert shape == table.names[name].shape
        assert part == tuple(range(n - n // ranks if str(axis) == split else 0, n) for axis, n in enumerate(shape))
    # The preset has the same tensors, in the same formats.
    preset = Release.find("glm-5.3-flash")
    dummy = size_up(config, preset, preset.dummy(), last, H200)
    assert (dummy.names, dummy.size) == (tally.names, tally.size)
