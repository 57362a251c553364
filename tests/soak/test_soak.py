"""A few of the soak's seeds."""

import os
import subprocess
import sys

import pytest

from tests.soak import checkers
from tests.soak.trial import run_trial


@pytest.mark.parametrize("seed", [0, 1, 2, 9, 19, 29, 178, 1225])
def test_the_promises_hold(seed, templates, tmp_path):
    assert checkers.violations(run_trial(seed, templates, tmp_path / "world")) == []


@pytest.mark.long
def test_a_seed_replays_to_the_last_digit_in_another_process():
    def replay(hashing):
        command = [
            sys.executable,
            "-m",
            "tests.soak",
            "--first",
            "20",
            "--seeds",
            "2",
            "--processes",
            "1",
            "-v",
        ]
        env = os.environ | {"PYTHONHASHSEED": hashing}
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
        return [line for line in done.stdout.splitlines() if line.startswith(("Start", "Plan"))]

    assert replay("1") == replay("2") != []
