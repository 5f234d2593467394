"""`pronk check` as users run it."""

import json
import subprocess

import pytest

from pronk_server.check.questions import Examiner
from tests.engine.checkpoints import tiny_glm, write_checkpoint
from tests.server.client import SMOLLM2
from tests.server.process import PRONK


def check(model, *flags):
    done = subprocess.run([PRONK, "check", str(model), "--device", "cpu", *flags], capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


@pytest.mark.slow
def test_weights_that_know_nothing_fail_every_question(tmp_path):
    folder = write_checkpoint(tmp_path, tiny_glm(layers=4, vocab_size=49152, max_position_embeddings=256))

    code, report, log = check(folder, "--tokenizer", SMOLLM2, "--api-key", "secret")

    assert code == 1 and log.endswith("error: Some checks failed.\n")
    assert "FAILED  What is the capital of France? (" in report
    assert report.endswith("1 checks passed, and 6 failed.\n")


def test_right_answers_pass(client, engine, encode):
    engine.script = encode("Paris, Jupiter, Shakespeare and 48213")

    findings = Examiner((client.http.base_url.host, client.http.base_url.port), None, False).questions(True)

    assert [passed for _, passed in findings][:5] == [True] * 5


@pytest.mark.slow
def test_smollm2_passes():
    code, report, _ = check(SMOLLM2)

    assert (code, report.splitlines()[-1]) == (0, "7 checks passed, and 0 failed.")


@pytest.mark.slow
def test_dummy_weights_on_two_ranks_need_only_be_finite(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(tiny_glm()))

    code, report, _ = check(tmp_path, "--load-format", "dummy", "-tp", "2")

    assert code == 0 and "ok      Random weights" in report


@pytest.mark.slow
def test_a_model_that_does_not_fit_ends_the_check_with_one_message():
    code, report, log = check("glm-5.3-flash", "--load-format", "dummy", "--max-model-len", "2048")

    assert code == 1 and "Kernels" not in report
    assert log.startswith("error: The weights do not fit") and log.count("\n") == 1
