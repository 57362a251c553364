"""Builds one conda environment, as a job of its own on the backend.

Packages are the user's code, so the agent never opens one. `builder.py` does, isolated like a job, with no network.
The build's working folder is mounted where jobs will see the prefix, because conda writes that path into files. It
gets nothing else of the job that caused it, since other users of that org will run what it makes.
"""

import asyncio
import dataclasses
import os
import re
import shutil
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from msgspec.structs import replace

from lidc_agent.apps.definition import App
from lidc_agent.apps.user_command import CONDA_PREFIX, WORK
from lidc_agent.backends.containers import INSIDE
from lidc_agent.backends.interface import Backend, Exit, Task, Workspace
from lidc_agent.host.tasks import finished
from lidc_agent.protocol.conda import LOCK
from lidc_agent.runner import workspace as folders
from lidc_agent.runner.attempt import Attempt
from lidc_agent.runner.disks import Disks
from lidc_agent.runner.log_files import read_log

# A build gets its job's time limit, within these bounds.
LEAST_TIME_S, MOST_TIME_S = 600, 3600
MAX_LOCK_BYTES = 4 * 2**20
_NAME = r"conda-[0-9a-f]{20}"
_LOG_BYTES_READ, _LOG_CHARS_SHOWN = 2**14, 1500
# The builder's exit status when this machine is at fault, and the shell's when it cannot start Python.
_UNFIT_MACHINE, _NO_PYTHON = 75, (126, 127)
_INSTALLING = "installing its conda environment"
_VERDICT = "lidc-conda: "


def packages_folder(space: Workspace) -> Path:
    return space.inputs / "environment"


def left_over(work_folder: Path) -> list[Workspace]:
    return [Workspace(path) for path in work_folder.glob("conda-*") if re.fullmatch(_NAME, path.name)]


class Builds:
    def __init__(self, backend: Backend, disks: Disks) -> None:
        self._backend = backend
        self._disks = disks

    async def run(
        self, space: Workspace, attempt: Attempt, offered: App, tell: Callable[[str], None]
    ) -> Exit:
        """Build in `space.work` from the staged packages, in the room that the attempt holds while it waits."""
        app, work = _builder_app(offered), attempt.work
        if not self._backend.protects_inputs(app):
            return Exit("lost", "this cluster has no sandbox in which to install it")
        lock = packages_folder(space) / LOCK
        if not lock.is_file() or lock.stat().st_size > MAX_LOCK_BYTES:
            return Exit("failed", "that folder has no lock; make the environment with `lidc conda put`")
        await finished(asyncio.ensure_future(asyncio.to_thread(_install_builder, space)))
        runtime_s = min(max(work.runtime_s or MOST_TIME_S, LEAST_TIME_S), MOST_TIME_S)
        task = Task(
            space, app, {}, replace(work.resources, gpu=0), runtime_s, str(work.owner), booking=work.booking
        )
        tell(_INSTALLING)
        self._disks.watch(space, work.resources.disk_mib)
        try:
            await finished(asyncio.ensure_future(self._backend.launch(task)))
            ended = await self._backend.wait(
                space,
                lambda: tell(_INSTALLING),
                lambda reason: tell(f"waiting to install its conda environment: {reason}"),
            )
        except asyncio.CancelledError:
            self._disks.forget(space)
            raise
        ended = await self._disks.judge(space, ended)
        return ended if ended.outcome == "succeeded" else await asyncio.to_thread(_explained, space, ended)

    async def remove(self, space: Workspace, may_be_running: bool) -> None:
        if may_be_running:
            await self._backend.cancel(space)
            await self._backend.wait(space, lambda: None, lambda reason: None)
        await self._backend.forget(space)
        await asyncio.to_thread(folders.remove, space)


def _builder_app(offered: App) -> App:
    """`offered` is the cluster's own definition of `command`, with its default image and its setup lines."""
    arguments = INSIDE.inputs / "builder.py", packages_folder(INSIDE), LOCK, CONDA_PREFIX
    return dataclasses.replace(
        offered,
        offer=replace(offered.offer, params={}),
        command=("{python}", "-I", "-B", *map(str, arguments)),
        network=False,
        shown_as="the installer",
        mounts=((WORK, CONDA_PREFIX),),
    )


def _install_builder(space: Workspace) -> None:
    """Copy the builder and py-rattler, which is found here and never imported."""
    shutil.copyfile(Path(__file__).with_name("builder.py"), space.inputs / "builder.py")
    if not ((rattler := find_spec("rattler")) and rattler.origin):
        raise FileNotFoundError("py-rattler is not installed beside the agent")
    shutil.copytree(Path(rattler.origin).parent, space.inputs / "rattler", copy_function=_link_or_copy)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def _explained(space: Workspace, ended: Exit) -> Exit:
    """The builder's verdict, with the end of what the packages' scripts printed."""
    size_bytes = space.log.lstat().st_size if os.path.lexists(space.log) else 0
    log = read_log(space, max(0, size_bytes - _LOG_BYTES_READ), _LOG_BYTES_READ).decode(errors="replace")
    printed, found, verdict = log.rpartition(_VERDICT)
    if ended.exit_code in _NO_PYTHON and not found:
        reason = (
            "the image of this cluster's `command` has no python3, which the installer needs; tell its admin"
        )
        return Exit("lost", reason, ran_s=ended.ran_s)
    reason = " ".join(verdict.split())[:_LOG_CHARS_SHOWN] if found else ended.reason
    if last_words := " | ".join((printed if found else log).strip().splitlines()[-5:])[-_LOG_CHARS_SHOWN:]:
        reason += f"; it printed: {last_words}"
    outcome = "lost" if ended.exit_code == _UNFIT_MACHINE or ended.outcome == "cancelled" else ended.outcome
    return dataclasses.replace(ended, outcome=outcome, reason=reason, exit_code=None)
