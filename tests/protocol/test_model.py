"""Checks docs/placement.pml with Spin. Every search is exhaustive."""

import re
import subprocess
from pathlib import Path

import pytest

from tests.requirements import need_program

MODEL = Path(__file__).parents[2] / "docs" / "placement.pml"
pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]


def search(folder, settings):
    need_program("spin")
    need_program("gcc")
    for command in (
        ["spin", "-a", *(f"-D{setting}" for setting in settings.split()), MODEL],
        [
            "gcc",
            "-O1",
            "-w",
            "-DSAFETY",
            "-DCOLLAPSE",
            "-DVECTORSZ=2048",
            "-DMEMLIM=3000",
            "-o",
            "pan",
            "pan.c",
        ],
    ):
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return subprocess.run(["./pan", "-w24", "-n"], cwd=folder, capture_output=True, text=True).stdout


@pytest.mark.parametrize(
    "settings",
    [
        "JOBS=1 FAULTS=4",
        "JOBS=1 FAULTS=2 RETRIES=1",
        "JOBS=2 FAULTS=2",
        "JOBS=2 FAULTS=1 RETRIES=1",
        "JOBS=2 OF_FIRST_HOME=2 FAULTS=1",
    ],
)
def test_no_job_starts_too_often_and_each_gets_one_final_state(tmp_path, settings):
    report = search(tmp_path, settings)
    assert "errors: 0" in report, report
    assert not re.search("not completed|too small|out of memory|MEMLIM bound", report), report
    print(settings, re.search(r"\S+ states, stored", report)[0])


@pytest.mark.parametrize(
    ("flaw", "violated"),
    [
        ("GRANT_NOT_WRITTEN_FIRST", "starts"),
        ("LAUNCH_NOT_WRITTEN_FIRST", "starts"),
        ("SETTLED_ATTEMPT_FORGOTTEN", "starts"),
        ("SLOT_ISSUED_AGAIN", "starts"),
        ("FAILED_SYNC_DECLINED", "starts"),
        ("UNSEEN_MEANS_UNSTARTED", "starts"),
        ("LATE_RESULT_COUNTS", "state"),
        ("OLD_EPOCH_ADMITTED RETRIES=1", "counted"),
        ("CENSUS_IGNORED RETRIES=1", "counted"),
    ],
)
def test_a_protocol_with_a_flaw_fails(tmp_path, flaw, violated):
    assert re.search(f"assertion violated .*{violated}", search(tmp_path, f"JOBS=1 {flaw}"))
