"""Readers, checks and seeds for what a TES client sends."""

from pathlib import PurePosixPath

import msgspec

from lidc_agent.apps import steps
from lidc_agent.errors import UsageError
from lidc_agent.tes import translation
from lidc_agent.tes.models import Task

TASKS = (
    """{"name": "a", "inputs": [{"url": "s3://b/i", "path": "/in/a"}, {"content": "x", "path": "/in/b"}],
    "outputs": [{"url": "s3://b/o", "path": "/out/[a-z]*.txt", "path_prefix": "/out/"}], "volumes": ["/v"],
    "executors": [{"image": "x", "command": ["a", "b c"], "stdout": "/out/o", "env": {"A": "b"}}]}""",
    """{"resources": {"cpu_cores": 2, "ram_gb": 0.5, "disk_gb": 1e2, "zones": ["a"]}, "tags": {"a": "b"},
    "executors": [{"image": "x:1", "command": ["a"], "workdir": "/w/x", "stdin": "/w/i", "ignore_error": true}]}""",
)


def read_task(text):
    try:
        task = msgspec.json.decode(text.encode(errors="replace"), type=Task)
    except msgspec.DecodeError as error:
        raise UsageError(ascii(error)) from None
    return translation.accepted(task)[0]


def check_task(task, data):
    """What is accepted can be run, as it was written, and mounts nothing over the job's own folders."""
    params = translation.request_of(task, ["lake:a/x"] * len(task.inputs or ())).params
    assert [list(step.command) for step in steps.steps_of(params)] == [
        list(e.command) for e in task.executors
    ]
    for volume in map(PurePosixPath, params.get("volume", ())):
        assert volume.parts[0] == "/" and ".." not in volume.parts
        assert volume.parts[1] not in steps.RESERVED


URLS = ("https://h:443/a/b%20c?x=1", "file:///a/./b", "file://localhost/a", "s3://b/k/l", "/a//b")


def check_place(place, data):
    origin, _, *parts = place
    assert origin.startswith(("file://", "s3://", "https://"))
    assert not any(part in ("", ".", "..") or "/" in part or "\0" in part for part in parts)
