import os
import subprocess

import pytest

from lidc_agent.backends.interface import Exit, Workspace
from lidc_agent.lake.steps import at_once
from lidc_agent.protocol.codec import decode, encode
from lidc_agent.protocol.placement import Ending
from lidc_agent.runner import outputs
from lidc_agent.runner import workspace as folders
from lidc_agent.runner.log_files import read_log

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


def in_bash(space, script):
    return subprocess.run(
        ["bash", "-O", "globstar", "-O", "nullglob", "-ec", script],
        cwd=space.work,
        env=os.environ | {"LC_ALL": "C.UTF-8"},
        check=True,
        capture_output=True,
        text=True,
    ).stdout


def delivered(space, ending):
    """Each output's content, as the home would get it."""
    assert ending.outcome == "succeeded", ending.reason
    source, contents = folders.source(space, "outputs"), {}
    for entry in ending.outputs.entries:
        with source(entry) as file:
            contents[entry.path] = file.read().decode().strip()
    return contents


@pytest.mark.parametrize(
    "pattern",
    [
        *("*", ".*", "**", "**/*", "**/*.txt", "**/.*", "*/*.txt", "out/**", "out/*", "out", "**/deep"),
        *(".cache/*", "**/**/b.txt", "?.txt", "[!a]*", "[^a]*", "[a-c].*", "[.]*", "[[:digit:]]*", "[]x]*"),
        *("*.{bam,bai}", "{out,.cache}/*.txt", "{a,{1,é}}.txt", "part{01..02}", "{a}*", r"\[*", "*.TXT"),
    ],
)
def test_a_pattern_takes_what_bash_would_copy(space, pattern):
    in_bash(
        space,
        """mkdir -p .cache out/deep out/.zarr
        touch a.txt 1.txt é.txt .hidden.txt x.bam x.bai part01 part02 part03 '[odd' ']' '{a}' .cache/x.txt
        touch out/b.txt out/.zattrs out/deep/c.txt out/.zarr/d.txt""",
    )
    expected = in_bash(space, f'for path in {pattern}; do find "${{path%/}}" -type f; done')
    assert set(delivered(space, describe(space, [pattern], SUCCESS))) == set(expected.splitlines())


@pytest.mark.parametrize("name", ["counts[1].tsv", "{a,b}.txt", "back\\slash"])
def test_a_name_that_only_looks_like_a_pattern_stands_for_itself(space, name):
    (space.work / name).write_text("x")
    assert delivered(space, describe(space, [name], SUCCESS)) == {name: "x"}


def test_a_link_within_the_working_folder_arrives_as_what_it_leads_to(space):
    in_bash(
        space,
        """mkdir -p run/deep; echo one >run/one; echo two >run/deep/two
        ln -s run/one relative; ln -s relative chained; ln -s "$PWD/run/one" absolute
        ln -s /job/work/run/one as-in-a-pod; ln -s ../work/run/one roundabout
        ln -s run/deep latest; ln -s ../one run/deep/up; ln -s latest/../one through""",
    )
    ending = describe(space, ["*"], SUCCESS)
    ones = ("run/one", "relative", "chained", "absolute", "as-in-a-pod", "roundabout", "through")
    expected = dict.fromkeys((*ones, "run/deep/up", "latest/up"), "one")
    assert delivered(space, ending) == expected | {"run/deep/two": "two", "latest/two": "two"}
    assert (ending.note, folders.still_there(space, ending)) == ("", ending)
    assert delivered(space, describe(space, ["latest/t*", "chained"], SUCCESS)) == {
        "latest/two": "two",
        "chained": "one",
    }


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("ln -s ../inputs/genome odd", "a link to an input"),
        ("ln -s /job/inputs/genome odd", "a link to an input"),
        ("ln -s ../../key odd", "a link out of the working folder"),
        ('ln -s "$(realpath ../..)" odd', "a link out of the working folder"),
        ("ln -s /job/work/../../key odd", "a link out of the working folder"),
        ("ln -s ../log odd", "a link out of the working folder"),
        ("ln -s .. odd", "a link out of the working folder"),
        ("ln -s ../.. .up; ln -s .up/key odd", "a link out of the working folder"),
        ("ln -s nothing odd", "a broken link"),
        ("ln -s odd odd", "a link in a loop"),
        ("ln -s . odd", "a link in a loop"),
        ("mkfifo odd", "not a regular file"),
        ("mkfifo .pipe; ln -s .pipe odd", "not a regular file"),
    ],
)
def test_what_cannot_be_an_output_is_left_out_with_a_note(space, tmp_path, script, reason):
    for path in (tmp_path / "key", space.inputs / "genome", space.log):
        path.write_text("not for the outputs")
    in_bash(space, f"echo kept >result; {script}")
    for patterns in (["*"], ["result", "odd"], ["**/*"]):
        ending = describe(space, patterns, SUCCESS)
        assert (delivered(space, ending), ending.note) == (
            {"result": "kept"},
            f"left out of the outputs: odd ({reason})",
        )
    assert set(delivered(space, describe(space, ["*/*"], SUCCESS))) <= {"odd/result"}


def test_empty_folders_among_the_outputs_are_listed(space):
    in_bash(space, "mkdir -p empty nested/empty full links unmatched; touch full/file; ln -s / links/root")
    ending = describe(space, ["empty", "n*", "full", "links"], SUCCESS)
    assert ending.outputs.empty_folders == ("empty", "links", "nested/empty")


def test_folders_that_link_to_each_other_are_followed_once(space):
    in_bash(space, "mkdir a b; echo a >a/file; echo b >b/file; ln -s ../b a/b; ln -s ../a b/a")
    ending = describe(space, ["a"], SUCCESS)
    assert (delivered(space, ending), ending.note) == (
        {"a/file": "a", "a/b/file": "b"},
        "left out of the outputs: a/b/a (a link in a loop)",
    )


def test_links_that_multiply_a_folder_without_end_fail_the_job(space, monkeypatch):
    monkeypatch.setattr(outputs, "_MAX_VISITS", 1000)
    in_bash(space, "mkdir {0..30}; for n in {0..29}; do ln -s ../$((n+1)) $n/a; ln -s ../$((n+1)) $n/b; done")
    assert "too many or too deep" in describe(space, ["0"], SUCCESS).reason


def test_a_note_on_many_odd_names_stays_short_and_can_be_sent(space):
    in_bash(space, r"touch result; for n in {1..50}; do ln -s nothing $'\xff\n'$n; done")
    ending = describe(space, ["*"], SUCCESS)
    assert ending.note.endswith("(a broken link) and 45 more")
    assert decode(encode(ending), Ending) == ending


def test_an_output_that_is_later_replaced_by_a_link_is_not_read(space, tmp_path):
    (tmp_path / "key").write_text("the agent's key")
    (space.work / "result").write_text("mine")
    ending = describe(space, ["result"], SUCCESS)
    in_bash(space, "ln -sf ../../key result")
    with pytest.raises(OSError, match="a link out of the working folder"):
        delivered(space, ending)


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("true", "did not write the output out/file"),
        ("ln -s ../.. out", "the output out/file is a link out of the working folder"),
        (
            "mkdir out; ln -s ../../../file out/file",
            "the output out/file is a link out of the working folder",
        ),
        ("mkdir out; mkfifo out/file", "not a regular file"),
    ],
)
def test_a_job_that_has_nothing_for_the_output_that_its_app_names_fails(space, tmp_path, script, cause):
    (tmp_path / "file").write_text("the agent's key")
    in_bash(space, script)
    ending = describe(space, ["out/file"], SUCCESS)
    assert (ending.outcome, ending.outputs) == ("failed", None)
    assert cause in ending.reason


def test_a_log_replaced_by_a_link_is_not_read(space, tmp_path):
    (tmp_path / "file").write_text("the agent's key")
    space.log.symlink_to(tmp_path / "file")
    assert (read_log(space, 0, 100), describe(space, [], SUCCESS).log) == (b"", None)
