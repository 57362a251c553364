"""What a task's document becomes, and what its job's results and streams give back."""

import asyncio
import subprocess
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial

import msgspec
import pytest

from lidc_agent.apps import steps, user_command
from lidc_agent.apps.steps import EXITED, Step
from lidc_agent.errors import LidcError
from lidc_agent.host.storage import Storage
from lidc_agent.matching.ads import Description
from lidc_agent.matching.hours import cluster_time
from lidc_agent.matching.match import Objection, match
from lidc_agent.protocol.data import Entry, Listing
from lidc_agent.tes import executor_logs, service, staging, translation
from lidc_agent.tes.models import Output, Task
from lidc_agent.tes.store import TaskStore
from tests.docs.pages import blocks
from tests.matching.scenes import RUNNER, Pair, job

TRUE = {"image": "alpine", "command": ["true"]}


def request(**fields):
    task, _ = translation.accepted(msgspec.convert({"executors": [TRUE]} | fields, Task))
    return translation.request_of(task, ["x"] * len(task.inputs or ()))


def test_only_the_tasks_own_folders_hide_those_of_the_image():
    inputs = [{"path": path, "content": ""} for path in ("/data/in/a", "/etc/tool.conf", "/var/out/b")]
    params = request(inputs=inputs, outputs=[{"path": "/var/out/c", "url": "/x"}], volumes=["/vol/A/"]).params
    targets = [str(target) for _, target in user_command.mounts(params)]
    assert targets == ["/job/work", "/data", "/etc/tool.conf", "/var/out", "/vol/A"]
    assert user_command.WORK not in dict(user_command.mounts(params))


def test_resources_and_backend_parameters_become_the_jobs():
    parameters = {"TIME": "2h", "gpu": "1", "require": "TARGET.Cpus > 4", "VmSize": "large"}
    resources = {
        "cpu_cores": 2,
        "ram_gb": 0.5,
        "disk_gb": 2,
        "zones": ["b"],
        "backend_parameters": parameters,
    }
    found = request(resources=resources)
    assert (found.cpu, found.memory_mib, found.disk_mib, found.gpu, found.runtime_s) == (
        2,
        512,
        2048,
        1,
        7200,
    )
    assert found.require == '(TARGET.Org == "b" || TARGET.Cluster == "b") && (TARGET.Cpus > 4)'
    task, [warning] = translation.accepted(
        msgspec.convert({"executors": [TRUE], "resources": resources}, Task)
    )
    assert "VmSize" in warning
    assert "VmSize" not in task.resources.backend_parameters


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (
            {"resources": {"backend_parameters": {"a": "b"}, "backend_parameters_strict": True}},
            "not supported",
        ),
        ({"resources": {"backend_parameters": {"time": "soon"}}}, "time"),
        ({"inputs": [{"path": "/data/a"}]}, "needs a `url`"),
        ({"inputs": [{"path": "a", "content": "x"}]}, "not an absolute path"),
        ({"inputs": [{"path": "/data/../a", "content": "x"}]}, "'..'"),
        ({"inputs": [{"path": "/data/a", "content": "x"}] * 2}, "two inputs"),
        ({"outputs": [{"path": "/data/*", "url": "/x"}]}, "needs a `path_prefix`"),
        ({"outputs": [{"path": "/data/*", "url": "/x", "path_prefix": "/other"}]}, "does not begin"),
        ({"outputs": [{"path": "/data/*/a", "url": "/x", "path_prefix": "/data/*"}]}, "does not begin"),
        ({"resources": {"backend_parameters": {"rank": "1", "RANK": "2"}}}, "twice"),
        ({"outputs": [{"path": "/out.txt", "url": "/x"}]}, "put it in a folder"),
        ({"volumes": ["/"]}, "cannot have"),
        ({"volumes": ["/proc/1"]}, "reserved"),
        ({"executors": [TRUE | {"env": {"a;b": ""}}]}, "cannot have the name"),
        ({"executors": [TRUE | {"stdin": "a"}]}, "not an absolute path"),
        ({"executors": [TRUE, TRUE | {"image": "/images/x.sif"}]}, "not the name of an image"),
        ({"executors": [TRUE] * 33}, "1 to 32"),
    ],
)
def test_what_cannot_be_honoured_is_refused(fields, cause):
    with pytest.raises(LidcError, match=cause):
        request(**fields)


@pytest.mark.parametrize(
    ("path", "prefix", "expected"),
    [
        ("/w/*.txt", "/w", ["a.txt", "a[1].txt", "{a,b}.txt"]),
        ("/w/{a,b}.*", "/w/", ["{a,b}.txt"]),
        ("/w/**/c.txt", "/", ["w/sub/c.txt"]),
        ("//w/./s?b/c.txt", "//w/./", ["sub/c.txt"]),
        ("/w/su*/c.txt", "/w/s", ["ub/c.txt"]),
        ("/w/s?b", "/w", ["sub/c.txt", "sub/deep/c.txt"]),
        ("/w/a[1].txt", None, [""]),
        ("/w/sub", None, ["c.txt", "deep/c.txt"]),
    ],
)
def test_wildcards_are_posixs(path, prefix, expected):
    names = "w/.b.txt", "w/a.txt", "w/a[1].txt", "w/sub/c.txt", "w/sub/deep/c.txt", "w/{a,b}.txt"
    results = Listing(True, tuple(Entry(name, 0, b"") for name in names))
    assert [one.inner for one in translation.matches(Output(path, "/x", None, prefix), results)] == expected


def test_every_image_must_pass_the_policy_and_the_runner_must_know_steps(tmp_path):
    terms = Pair(tmp_path, next(text for text in blocks("commands", "toml") if "RequestImage" in text))

    def takes(*images, features=("images", "steps")):
        wanted = request(executors=[TRUE | {"image": image} for image in images])
        seen = Description(RUNNER, terms.terms, (), cluster_time(0, 0), 1, features=features)
        return not isinstance(match(replace(job(), request=wanted), seen, terms.send), Objection)

    ours = "registry.lab-b.example/x"
    assert takes(ours, f"{ours}2")
    assert not any((takes(ours, "alpine"), takes("alpine", ours), takes(ours, features=("images",))))


@pytest.mark.parametrize("page_bytes", [1, 7, 10**6])
def test_the_streams_are_cut_at_each_step_wherever_a_page_ends(page_bytes):
    long_argument = "it's $(long) " * 1000
    plan = [
        Step(("sh", "-c", 'printf %s "$0" >&2; exit 3', long_argument), ignore_error=True),
        Step(("true",)),
    ]
    assert steps.steps_of({"steps": steps.encoded(plan)}) == plan
    runs = [
        subprocess.run(["sh", "-c", steps.script(step, number)], capture_output=True, check=True)
        for number, step in enumerate(plan, 1)
    ]
    stream = b"".join(run.stderr for run in runs)

    async def pages():
        for start in range(0, len(stream), page_bytes):
            yield stream[start : start + page_bytes]

    printed, marks = asyncio.run(executor_logs.split(pages(), EXITED, 2))
    assert [(printed[n].text, marks[n][1]) for n in (1, 2)] == [(long_argument[-8192:], b"3"), ("", b"0")]


def test_a_task_ends_once_and_only_old_ended_ones_are_removed(tmp_path):
    store = TaskStore(Storage().database(tmp_path / "agent.db"))
    for name in ("old", "new", "running"):
        store.add(name, "ada", name, {}, b"", b"")
    store.end("old", "COMPLETE", 10, b"", b"")
    store.end("new", "COMPLETE", 30, b"", b"")
    store.end("new", "CANCELED", 31, b"", b"")
    store.advance("new", "CANCELING")
    list(store.remove_ended(20))
    found = store.latest("ada", 100, 10, "", "", {})
    assert [(row.id, row.state) for row in found] == [("running", "QUEUED"), ("new", "COMPLETE")]


def written_of(names, *outputs):
    written = staging.Written()
    task = msgspec.convert({"executors": [TRUE], "outputs": outputs}, Task)
    found = written.match(task, Listing(True, tuple(Entry(name, 0, b"") for name in names)))
    return [match.path for _, match in found], written.problems


def test_two_files_for_one_url_are_a_problem_and_one_file_that_matches_twice_is_not():
    def pattern(folder, url):
        return {"path": f"{folder}/*", "path_prefix": folder, "url": url}

    names = "a/x", "b/x", "b/y"
    assert written_of(names, pattern("/a", "/s"), {"path": "/a/x", "url": "file:///s/x"}) == (["a/x"], [])
    for same in ("/s", "file:///s/", "/s//."):
        found, [problem] = written_of(names, pattern("/a", "/s"), pattern("/b", same))
        assert found == ["a/x", "b/y"] and "/a/x and /b/x" in problem


def test_a_task_cannot_multiply_its_outputs_without_end(monkeypatch):
    monkeypatch.setattr(staging, "MAX_FILES", 3)
    with pytest.raises(LidcError, match="over 3 files"):
        written_of(("a/x", "a/y"), {"path": "/a", "url": "/s/1"}, {"path": "/a", "url": "/s/2"})


@pytest.mark.parametrize(("has_succeeded", "codes"), [(False, [0, 137]), (True, [0])])
def test_a_log_that_was_cut_gives_a_job_that_succeeded_no_killed_executor(monkeypatch, has_succeeded, codes):
    runs = [
        subprocess.run(["sh", "-c", steps.script(Step(("true",)), number)], capture_output=True)
        for number in (1, 2)
    ]

    async def logs(session, job_id, follow, stream):
        yield b"".join(getattr(run, stream) for run in runs)[:-10]

    monkeypatch.setattr(executor_logs.queries, "logs", logs)
    found = asyncio.run(executor_logs.read(None, "job", 2, has_succeeded))
    assert [one.exit_code for one in found] == codes


async def test_a_users_unfinished_tasks_are_bounded_in_bytes(world, monkeypatch):
    a = await world.org("a")
    session = a.session()
    # It waits for a cluster that runs commands.
    monkeypatch.setattr(service, "check_allowed", lambda *_: asyncio.sleep(0))
    monkeypatch.setattr(service.Tes, "_submit", lambda *_: asyncio.Event().wait())
    monkeypatch.setattr(service, "MAX_UNFINISHED_BYTES_PER_USER", 2500)
    task = msgspec.convert({"executors": [TRUE], "description": "x" * 1000}, Task)
    with closing(a.folder.database()) as database:
        store = TaskStore(database)
        tes = service.Tes(store, a.folder, a.host, lambda _: nullcontext(session))
        create = partial(tes.create, session, session.me.identity.certs, task)
        first, _ = await create(), await create()
        with pytest.raises(LidcError, match="unfinished tasks"):
            await create()
        store.end(first, "COMPLETE", 0, b"", b"")
        await create()
        await tes.close()
