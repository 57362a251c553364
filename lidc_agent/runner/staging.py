"""An attempt's data at the runner: its inputs, from the cache or the nearest holder, and a copy of its outputs."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from lidc_agent.apps.definition import App
from lidc_agent.apps.params import check_file, find_param
from lidc_agent.backends.interface import Workspace
from lidc_agent.errors import LidcError, NoRoom, Unreachable
from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import concurrently
from lidc_agent.lake import files
from lidc_agent.lake.access.permits import Right, right_of
from lidc_agent.lake.service import Lake
from lidc_agent.lake.space import Account, check_disk
from lidc_agent.lake.transfer import Meter
from lidc_agent.overlay.node import Node
from lidc_agent.protocol import placement
from lidc_agent.protocol.data import CHUNK_BYTES, Listing
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.lake import Read
from lidc_agent.protocol.placement import InputId, Moved
from lidc_agent.rpc.pipeline import Span
from lidc_agent.runner import workspace as folders
from lidc_agent.runner.store import Attempt, Work
from lidc_agent.units import format_size

# How long an attempt holds its room while nothing of an input comes.
PATIENCE_S = 600.0
# Once its origin is gone for good, and only copies are left.
SHORT_PATIENCE_S = 30.0
AT_ONCE = 8
TELL_EVERY_S = 1.0
# Smaller outputs reach the next job from their home as quickly.
CACHED_OUTPUT_BYTES = 2**16


class Staging:
    def __init__(self, node: Node, lake: Lake, work: Path, protects_inputs: Callable[[App], bool]) -> None:
        self._node = node
        self._lake = lake
        self._work = work
        self._protects_inputs = protects_inputs

    def check_room(self, work: Work, home: Principal) -> None:
        rights = [right_of(wire) for wires in work.inputs.values() for wire in wires]
        lacking = [right for right in rights if not self._lake.copies.has(right)]
        if largest := max(lacking, key=lambda right: right.manifest.size_bytes, default=None):
            self._lake.cache.check_room(Account(largest.origin, home.org), largest.manifest.size_bytes)

    async def prepare(self, workspace: Workspace) -> None:
        if workspace.root.exists():  # An earlier run of the agent had begun.
            await asyncio.to_thread(folders.remove, workspace)
        folders.create(workspace)

    async def stage(
        self, attempt: Attempt, app: App, workspace: Workspace, tell: Callable[[str, Moved], None]
    ) -> Moved:
        assert attempt.work
        wanted = [
            (InputId(attempt.id, typed, index), right_of(wire), Meter())
            for typed, wires in attempt.work.inputs.items()
            for index, wire in enumerate(wires)
        ]
        left = iter(wanted)
        total = sum(right.manifest.size_bytes for _, right, _ in wanted)
        began = monotonic()

        meters = [meter for *_, meter in wanted]

        async def take_in_turn() -> None:
            for input_id, right, meter in left:
                param = find_param(app.offer, input_id.param) or input_id.param
                target = workspace.inputs / param / right.manifest.name.base
                await self._stage(attempt.home, input_id, right, meter, target, self._protects_inputs(app))
                meter.done_bytes = right.manifest.size_bytes
                await asyncio.to_thread(check_file, app.offer, param, target.name, target)

        async with concurrently(take_in_turn() for _ in wanted[:AT_ONCE]) as takers:
            while not all(taker.done() for taker in takers):
                done, pending = await asyncio.wait(
                    takers, timeout=TELL_EVERY_S, return_when=asyncio.FIRST_EXCEPTION
                )
                for taker in done:
                    taker.result()
                if pending:
                    tell(_progress(meters, total), _moved(meters, began))

        return _moved(meters, began)

    async def cache_outputs(self, home: Principal, workspace: Workspace, outputs: Listing) -> bool:
        """So that a job which takes them need not go to their home."""
        if home == self._node.me or outputs.size_bytes < CACHED_OUTPUT_BYTES:
            return False
        read = files.reader(outputs, folders.source(workspace, "outputs"))

        async def pull(spans: Sequence[Span]) -> AsyncGenerator[bytes, None]:
            for start, size in spans:
                for offset in range(start, start + size, CHUNK_BYTES):
                    yield await read(offset, min(CHUNK_BYTES, start + size - offset))

        with suppress(LidcError):
            await self._lake.contents.receive(Account(home, home.org), outputs, pull)
            return True
        return False

    async def _stage(
        self, home: Principal, wanted: InputId, right: Right, meter: Meter, target: Path, link: bool
    ) -> None:
        pause, moved_bytes, moved_at = self._node.backoff(right.origin), 0, monotonic()
        sources = partial(self._sources, home, wanted, right)
        check_disk(self._work, 0 if link else right.manifest.size_bytes, "its disk")
        while True:
            try:
                return await self._lake.fetcher.stage(right, home.org, sources, meter, target, link)
            except (Unreachable, NoRoom) as error:
                if isinstance(error, NoRoom):  # It is worth a wait only if other jobs' inputs are in the way.
                    self._lake.cache.check_room(Account(right.origin, home.org), right.manifest.size_bytes)
                if meter.moved_bytes > moved_bytes:
                    moved_bytes, moved_at = meter.moved_bytes, monotonic()
                gone = self._node.view.has_gone(right.origin)
                if monotonic() - moved_at > (SHORT_PATIENCE_S if gone else PATIENCE_S):
                    raise
                await pause()

    async def _sources(
        self, home: Principal, wanted: InputId, right: Right
    ) -> tuple[Read, Sequence[Principal]]:
        lent = await self._node.rpc.call(self._node.view.successions.granter(home), placement.INPUT, wanted)
        return Read(right.wire, lent.delegation), lent.holders


def _moved(meters: list[Meter], began: float) -> Moved:
    """Inputs come side by side, so their times may overlap."""
    took_s = min(sum(meter.moved_s for meter in meters), monotonic() - began)
    return Moved(sum(meter.moved_bytes for meter in meters), took_s)


def _progress(meters: list[Meter], total_bytes: int) -> str:
    done = min(total_bytes, sum(meter.done_bytes for meter in meters))
    holders = ", ".join(sorted({str(meter.holder) for meter in meters if meter.holder})[:3])
    return (
        f"{100 * done // max(total_bytes, 1)} % of {format_size(total_bytes)}"
        + f", from {holders}" * bool(holders)
    )
