import os

import pytest

from lidc_agent.backends.interface import Exit, Workspace
from lidc_agent.lake.steps import at_once
from lidc_agent.runner import workspace as folders

SUCCESS = Exit("succeeded", "exited with status 0", 0)


def describe(space, patterns, ended):
    return at_once(folders.describe(space, patterns, ended))


@pytest.fixture
def space(tmp_path):
    space = Workspace(tmp_path / "attempt")
    folders.create(space)
    return space


def test_outputs_are_the_files_that_match_with_whole_folders_and_each_once(space):
    for name in ("hits.tsv", "more.tsv", "scratch", "plots/deep/one.png"):
        (space.work / name).parent.mkdir(parents=True, exist_ok=True)
        (space.work / name).write_text(name)
    ending = describe(space, ["hits.tsv", "*.tsv", "plots", "*.none"], SUCCESS)
    assert [entry.path for entry in ending.outputs.entries] == ["hits.tsv", "more.tsv", "plots/deep/one.png"]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda out, outside: None, "did not write the output out/file"),
        (lambda out, outside: out.symlink_to(outside), "is a link"),
        (lambda out, outside: (out.mkdir(), (out / "file").symlink_to(outside / "file")), "is a link"),
        (lambda out, outside: (out.mkdir(), os.mkfifo(out / "file")), "not a regular file"),
    ],
)
def test_an_output_that_is_missing_or_leads_elsewhere_fails_the_job(space, tmp_path, make, cause):
    (tmp_path / "file").write_text("the agent's key")
    make(space.work / "out", tmp_path)
    ending = describe(space, ["out/file"], SUCCESS)
    assert (ending.outcome, ending.outputs) == ("failed", None)
    assert cause in ending.reason


def test_a_log_replaced_by_a_link_is_not_read(space, tmp_path):
    (tmp_path / "file").write_text("the agent's key")
    space.log.symlink_to(tmp_path / "file")
    assert (folders.read_log(space, 0, 100), describe(space, [], SUCCESS).log) == (b"", None)
