"""An output whose name cannot be delivered fails the job, with a reason that the user can act on."""

import os

import pytest

from lidc_agent.backends.interface import Exit, Workspace
from lidc_agent.lake.steps import at_once
from lidc_agent.runner import workspace as folders


@pytest.mark.parametrize("make", [os.mkdir, os.mknod])
@pytest.mark.parametrize(("name", "shown"), [(b"caf\xe9.txt", r"'caf\xe9.txt'"), (b"a\nb", r"'a\nb'")])
def test_the_reason_names_the_output_and_says_what_to_do(tmp_path, make, name, shown):
    folders.create(workspace := Workspace(tmp_path / "job"))
    make(workspace.work / os.fsdecode(name))
    ending = at_once(folders.describe(workspace, ["*"], Exit("succeeded", "sh finished", 0)))
    assert (ending.outcome, shown in ending.reason, "rename" in ending.reason) == ("failed", True, True)
