"""Puts an attempt's input files in its workspace, from the lake's cache or from the nearest cluster that has them."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from lidc_agent.apps import user_command
from lidc_agent.apps.command import staged_paths
from lidc_agent.apps.definition import App
from lidc_agent.apps.params import check_file, find_param
from lidc_agent.errors import NoRoom, Unreachable, UsageError
from lidc_agent.folder.layout import Folder
from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import concurrently, for_each
from lidc_agent.lake.access.permits import Right, right_of
from lidc_agent.lake.service import Lake
from lidc_agent.lake.space import Account, check_disk
from lidc_agent.lake.transfer import Meter
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.overlay.view import View
from lidc_agent.protocol import conda, placement
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.lake import Read
from lidc_agent.protocol.placement import InputId, Moved
from lidc_agent.protocol.request import COMMAND_APP
from lidc_agent.runner import unchanged
from lidc_agent.runner.attempt import Attempt, Work
from lidc_agent.units import format_size

# How long an attempt keeps its room while no byte of an input arrives.
PATIENCE_S = 600.0
# The same, once the input's origin has left for good and only copies can help.
SHORT_PATIENCE_S = 30.0
AT_ONCE = 8
PROGRESS_EVERY_S = 1.0


class _Wanted(NamedTuple):
    id: InputId
    right: Right
    target: Path
    may_link: bool
    meter: Meter


def conda_input(attempt: Attempt) -> tuple[InputId, Right] | None:
    """The dataset with the job's conda environment, if it has one."""
    for typed, wires in attempt.work.inputs.items() if attempt.work.app == COMMAND_APP else ():
        if typed.lower() == conda.PARAM and wires:
            return InputId(attempt.id, typed, 0), right_of(wires[0])
    return None


class Inputs:
    def __init__(
        self, rpc: Rpc, view: View, lake: Lake, folder: Folder, protects_inputs: Callable[[App], bool]
    ) -> None:
        self._rpc = rpc
        self._view = view
        self._lake = lake
        self._work_folder = folder.work
        self._storage = folder.storage
        self._protects_inputs = protects_inputs

    def check_room(self, work: Work, home: Principal) -> None:
        """Raise if the cache could never hold the largest input that it lacks."""
        rights = [right_of(wire) for wires in work.inputs.values() for wire in wires]
        lacking = [right for right in rights if not self._lake.copies.has(right)]
        if largest := max(lacking, key=lambda right: right.manifest.size_bytes, default=None):
            self._lake.cache.check_room(Account(largest.origin, home.org), largest.manifest.size_bytes)

    async def fetch(self, attempt: Attempt, app: App, progress: Callable[[str, Moved], None]) -> Moved:
        """All but a conda environment, whose packages are needed only if it has to be built."""
        moved = await self._fetch_all(attempt, self._wanted(attempt, app), progress, app)
        if app.offer.runs_commands and (attempt.work.inputs or "folder" in attempt.work.values):
            await asyncio.to_thread(_make_folders, attempt)
            await asyncio.to_thread(unchanged.record, attempt.workspace, self._storage)
        return moved

    async def fetch_conda(
        self, attempt: Attempt, target: Path, progress: Callable[[str, Moved], None]
    ) -> Moved:
        found = conda_input(attempt)
        assert found
        return await self._fetch_all(attempt, [_Wanted(*found, target, True, Meter())], progress)

    async def _fetch_all(
        self,
        attempt: Attempt,
        wanted: list[_Wanted],
        progress: Callable[[str, Moved], None],
        app: App | None = None,
    ) -> Moved:
        """With an `app`, each file is checked against its parameter."""
        if not wanted:
            return Moved()
        total_bytes = sum(one.right.manifest.size_bytes for one in wanted)
        meters = [one.meter for one in wanted]
        began_at = monotonic()

        async def fetch_one(one: _Wanted) -> None:
            try:
                await self._fetch_one(attempt.home, one.id, one.right, one.meter, one.target, one.may_link)
            except (FileExistsError, IsADirectoryError, NotADirectoryError):
                raise UsageError(f"its inputs have both a file and a folder at {one.target.name!r}") from None
            one.meter.done_bytes = one.right.manifest.size_bytes
            if app:
                await asyncio.to_thread(check_file, app.offer, one.id.param, one.target.name, one.target)

        async def fetch_all() -> None:
            # An input that goes inside another comes after it, and replaces what is there.
            for _, level in groupby(sorted(wanted, key=_depth), _depth):
                await for_each(list(level), fetch_one, AT_ONCE)

        async with concurrently([fetch_all()]) as [fetching]:
            while not (await asyncio.wait([fetching], timeout=PROGRESS_EVERY_S))[0]:
                progress(_progress(meters, total_bytes), _moved(meters, began_at))
            fetching.result()
        return _moved(meters, began_at)

    def _wanted(self, attempt: Attempt, app: App) -> list[_Wanted]:
        space, wanted = attempt.workspace, []
        for typed, wires in attempt.work.inputs.items():
            param = find_param(app.offer, typed) or typed
            if app.offer.runs_commands and param == conda.PARAM:
                continue
            is_copied = app.offer.runs_commands and param == "input"
            rights = list(map(right_of, wires))
            targets = (
                [space.root / place for place in user_command.places(attempt.work.values)]
                if is_copied
                else [
                    space.inputs / param / path
                    for path in staged_paths([right.manifest.name.base for right in rights])
                ]
            )
            for index, (right, target) in enumerate(zip(rights, targets, strict=True)):
                may_link = self._protects_inputs(app) and not is_copied
                wanted.append(_Wanted(InputId(attempt.id, typed, index), right, target, may_link, Meter()))
        return wanted

    async def _fetch_one(
        self, home: Principal, wanted: InputId, right: Right, meter: Meter, target: Path, link: bool
    ) -> None:
        size_bytes, moved_bytes, moved_at = right.manifest.size_bytes, 0, monotonic()

        def has_stalled() -> bool:
            nonlocal moved_bytes, moved_at
            if meter.moved_bytes > moved_bytes:
                moved_bytes, moved_at = meter.moved_bytes, monotonic()
            patience_s = SHORT_PATIENCE_S if self._view.has_gone(right.origin) else PATIENCE_S
            return monotonic() - moved_at > patience_s

        sources = partial(self._sources, home, wanted, right)
        check_disk(self._work_folder, 0 if link else size_bytes, "its disk")
        async for trial in self._rpc.retrying(right.origin, (Unreachable, NoRoom), has_stalled):
            with trial:
                await self._lake.fetcher.stage(right, home.org, sources, meter, target, link)
            if trial.retry_state.outcome and isinstance(trial.retry_state.outcome.exception(), NoRoom):
                # Waiting helps only if other jobs' inputs are in the way. This raises if they are not.
                self._lake.cache.check_room(Account(right.origin, home.org), size_bytes)

    async def _sources(
        self, home: Principal, wanted: InputId, right: Right
    ) -> tuple[Read, Sequence[Principal]]:
        delegated = await self._rpc.call(self._view.successions.granter(home), placement.INPUT, wanted)
        return Read(right.wire, delegated.delegation), delegated.holders


def _make_folders(attempt: Attempt) -> None:
    for folder in user_command.folders(attempt.work.values):
        try:
            (attempt.workspace.root / folder).mkdir(parents=True, exist_ok=True)
        except (FileExistsError, NotADirectoryError):
            raise UsageError(f"it has both an input and a folder at {folder.name!r}") from None


def _depth(wanted: _Wanted) -> int:
    return len(wanted.target.parts)


def _moved(meters: list[Meter], began_at: float) -> Moved:
    """Inputs are fetched side by side, so their times may overlap."""
    took_s = min(sum(meter.moved_s for meter in meters), monotonic() - began_at)
    return Moved(sum(meter.moved_bytes for meter in meters), took_s)


def _progress(meters: list[Meter], total_bytes: int) -> str:
    done_bytes = min(total_bytes, sum(meter.done_bytes for meter in meters))
    text = f"fetching its inputs: {100 * done_bytes // max(total_bytes, 1)} % of {format_size(total_bytes)}"
    holders = sorted({str(meter.holder) for meter in meters if meter.holder})
    return f"{text}, from {', '.join(holders[:3])}" if holders else text
