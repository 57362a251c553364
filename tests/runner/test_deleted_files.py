"""Files that are open but deleted count against the job in whose folders they were."""

import os
import tempfile
from contextlib import ExitStack

from lidc_agent.backends.interface import Workspace
from lidc_agent.runner import deleted_files, workspace


def test_a_deleted_file_counts_once_and_only_for_its_own_job(tmp_path):
    hog, neighbour = Workspace(tmp_path / "hog"), Workspace(tmp_path / "neighbour")
    for one in (hog, neighbour):
        workspace.create(one)
    with ExitStack() as opened:
        for folder in (hog.tmp, tmp_path):
            file = opened.enter_context(tempfile.TemporaryFile(dir=folder))
            file.write(os.urandom(2**20))
            os.fsync(file)
            opened.callback(os.close, os.dup(file.fileno()))
        held = deleted_files.bytes_held([hog, neighbour])
    assert {one: round(size / 2**20) for one, size in held.items()} == {hog: 1}
