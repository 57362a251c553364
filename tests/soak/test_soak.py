"""A few of the soak's seeds."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.soak import checkers
from tests.soak.overlay import make_templates
from tests.soak.trial import run_trial

CHECKOUT = Path(__file__).parents[2]


@pytest.mark.parametrize("seed", [0, 1, 2, 9, 19, 29, 178, 1225, 22022])
def test_the_promises_hold(seed, templates, tmp_path):
    assert checkers.violations(run_trial(seed, templates, tmp_path / "world")) == []


def test_the_overlays_that_seeds_start_from_always_have_the_same_certificates(templates, tmp_path):
    def certificates(root):
        return {path.relative_to(root): path.read_bytes() for path in root.rglob("*.cert")}

    assert certificates(make_templates(tmp_path)) == certificates(templates) != {}


@pytest.mark.long
def test_a_seed_replays_to_the_last_digit_in_another_process_and_folder(tmp_path):
    def replay(hashing, folder):
        command = [sys.executable, "-m", "tests.soak", "--first=20", "--seeds=2", "--processes=1", "-v"]
        env = os.environ | {"PYTHONHASHSEED": hashing, "PYTHONPATH": str(CHECKOUT)}
        done = subprocess.run(command, env=env, cwd=folder, capture_output=True, text=True, check=True)
        return [line for line in done.stdout.splitlines() if line.startswith(("Start", "Plan"))]

    first = replay("1", CHECKOUT)
    assert any(line.startswith("Plan(name='after") for line in first), "these seeds have no chain"
    assert first == replay("2", tmp_path)
