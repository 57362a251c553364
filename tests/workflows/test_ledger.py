"""A local file is read from the lake only while it is as its job made it."""

import os
from pathlib import Path

import pytest

from snakemake_executor_plugin_lidc.ledger import Ledger
from tests.processes import eventually


def edit_unseen(path):
    """Keeps its size and its modification time."""
    before = os.stat(path)

    def has_moved_on():
        Path(path).write_text("new")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        return os.stat(path).st_ctime_ns > os.stat("marker").st_ctime_ns

    eventually(has_moved_on)


@pytest.fixture
def later_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("older/in/a", "parts/in/a", "parts/in/b", "marker"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("old")
    ledger = Ledger()
    ledger.add("parts", "job:ID/parts")
    ledger.confirm(["parts"])
    return Ledger()


def test_an_edited_file_and_its_folder_lose_their_origin_and_the_other_files_keep_theirs(later_run):
    assert later_run.origin_of("parts").name == "job:ID/parts"
    edit_unseen("parts/in/a")
    assert later_run.origin_of("parts") is later_run.origin_of("parts/in/a") is None
    assert later_run.origin_of("parts/in/b").name == "job:ID/parts/in/b"


def test_a_folder_that_took_its_place_has_no_origin(later_run):
    os.rename("parts", "aside")
    os.rename("older", "parts")
    assert later_run.origin_of("parts") is later_run.origin_of("parts/in/a") is None
