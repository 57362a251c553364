"""Real jobs for tests: an app from its text, a staged workspace, and waiting on conditions."""

import asyncio
import json
import shutil
import time
from contextlib import asynccontextmanager

import psutil

from lidc_agent.apps.definition import read_app
from lidc_agent.apps.params import check_request
from lidc_agent.backends.interface import Task, Workspace
from lidc_agent.backends.local.backend import LocalBackend
from lidc_agent.backends.wrapping import Wrapping
from lidc_agent.protocol.resources import Resources

SIZE = Resources(cpu=4, memory_mib=4096)


def make_app(folder, command, more=""):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "app.toml"
    path.write_text(f'name = "test"\ncommand = {json.dumps(command)}\n{more}')
    return read_app(path)


def stage(folder, app, values=None, files=None, *, cpu=1, memory_mib=512, runtime_s=None):
    workspace = Workspace(folder / "the job's folder")
    for part in (workspace.inputs, workspace.work, workspace.tmp):
        part.mkdir(parents=True)
    values = dict(values or {})
    for param, source in (files or {}).items():
        (workspace.inputs / param).mkdir()
        shutil.copy(source, workspace.inputs / param)
        values[param] = (source.name,)
    return Task(workspace, app, check_request(app.offer, values), Resources(cpu, memory_mib), runtime_s)


def make_task(folder, command, more="", **details):
    return stage(folder, make_app(folder, command, more), **details)


@asynccontextmanager
async def opened():
    backend = LocalBackend(SIZE, Wrapping())
    await backend.open(lambda: None)
    try:
        yield backend
    finally:
        await backend.close()


async def finish(backend, task):
    return await backend.wait(task.workspace, lambda: None, print)


def run(task, started=lambda: None):
    async def scenario():
        async with opened() as backend:
            await backend.launch(task)
            return await backend.wait(task.workspace, started, print)

    return asyncio.run(scenario())


async def until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.005)
    return result


async def noted(task, name):
    """The process whose id the job wrote to a file of this name."""
    path = task.workspace.work / name
    await until(lambda: path.exists() and path.read_text().endswith("\n"))
    return psutil.Process(int(path.read_text()))


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
