"""What follows an attempt's exit: accounting, a listing of its log and outputs, and at last their removal."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from lidc_agent.backends.interface import Backend, Workspace
from lidc_agent.errors import LidcError
from lidc_agent.host.audit import Audit
from lidc_agent.host.clock import Host
from lidc_agent.host.tasks import insist
from lidc_agent.lake import files
from lidc_agent.lake.contents import Contents
from lidc_agent.lake.space import Account
from lidc_agent.lake.steps import stepwise
from lidc_agent.matching.store import UsageStore
from lidc_agent.protocol.data import CHUNK_BYTES, Listing
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import MAX_CPU_SECONDS
from lidc_agent.rpc.pipeline import Span
from lidc_agent.runner import workspace as folders
from lidc_agent.runner.attempt import Attempt
from lidc_agent.runner.capacity.allocator import Allocator
from lidc_agent.runner.conda.environments import Environments
from lidc_agent.runner.events import CleanedUp, Described, Event
from lidc_agent.runner.installations import Installations
from lidc_agent.units import MIB

log = logging.getLogger(__name__)

# Smaller outputs are not copied into the lake's cache, since the next job gets them from their home as quickly.
CACHED_OUTPUT_BYTES = 2**16


class Results:
    def __init__(
        self,
        me: Principal,
        host: Host,
        audit: Audit,
        backend: Backend,
        contents: Contents,
        usage: UsageStore,
        allocator: Allocator,
        installations: Installations,
        environments: Environments,
    ) -> None:
        self._me = me
        self._host = host
        self._audit = audit
        self._backend = backend
        self._contents = contents
        self._usage = usage
        self._allocator = allocator
        self._installations = installations
        self._environments = environments

    async def describe(self, attempt: Attempt) -> Event:
        work, exit = attempt.work, attempt.exit
        assert exit
        now = self._host.now()
        ended_at = max(0.0, min(exit.ended_at or now, now))
        # The usage is recorded before the room is freed, so that a quota of CPU-hours always counts one of them.
        if exit.ran_s:
            used = (
                attempt.home,
                work.owner,
                work.app,
                work.room.total,
                exit.ran_s,
                ended_at,
                exit.backend_id or None,
            )
            await insist(partial(self._usage.add, "given", attempt.id, *used))
        if exit.by_admin and not attempt.bars_job:
            await insist(
                partial(self._audit.record, "cancelled", work.owner, f"job {attempt.id.job}: {exit.reason}")
            )
        self._allocator.release(attempt.id, ran=True)
        outputs = *work.outputs, *await self._environments.release(attempt)
        ending = await stepwise(folders.describe(attempt.workspace, outputs, exit))
        # An aborted attempt has only some of its inputs, and an executor's folder is of no use to its user.
        if ending.outcome in ("failed", "cancelled") and attempt.phase == "exited" and not work.framework:
            only = None if work.user_code else work.outputs
            ending = await stepwise(folders.describe_partial(attempt.workspace, exit, ending, only))
        peak_bytes, cpu_s = exit.used.peak_memory_bytes, exit.used.cpu_seconds
        # The kill may have come between two samples, or left nothing to read the counters.
        if exit.out_of_memory:
            peak_bytes = max(peak_bytes or 0, work.resources.memory_mib * MIB)
        cached = ending.outputs is not None and await self._cache_outputs(attempt, ending.outputs)
        # A note says that a background process was stopped. Another run might let it finish, so cache no such result.
        installation = None
        if ending.outcome == "succeeded" and not exit.note:
            installation = await self._installations.after(work.digest, attempt.workspace)
        log.info("job %s of %s ended here: %s", attempt.id.job, work.owner, ending.reason)
        return Described(
            replace(
                ending,
                ran_s=exit.ran_s,
                app=work.digest,
                app_version=work.app_version,
                installation=installation,
                cached=cached,
                peak_memory_bytes=peak_bytes and min(peak_bytes, 2**53),
                cpu_seconds=cpu_s and min(round(cpu_s, 3), MAX_CPU_SECONDS),
                ended_at=ended_at,
                bars_job=exit.by_admin,
            )
        )

    async def clean_up(self, attempt: Attempt) -> Event:
        await self.remove(attempt.workspace)
        return CleanedUp()

    async def remove_stray(self, workspace: Workspace) -> None:
        """Stop and remove an attempt that has no record, because it began after the backup that was restored."""
        await self._backend.cancel(workspace)
        await self._backend.wait(workspace, lambda: None, lambda reason: None)
        await self.remove(workspace)

    async def remove(self, workspace: Workspace) -> None:
        await self._backend.forget(workspace)
        await asyncio.to_thread(folders.remove, workspace)

    async def _cache_outputs(self, attempt: Attempt, outputs: Listing) -> bool:
        """Keep a copy, so that a job which reads these outputs here need not fetch them from their home."""
        if attempt.home == self._me or outputs.size_bytes < CACHED_OUTPUT_BYTES:
            return False
        read = files.reader(outputs, folders.source(attempt.workspace, "outputs"))

        async def pull(spans: Sequence[Span]) -> AsyncGenerator[bytes, None]:
            for start, size in spans:
                for offset in range(start, start + size, CHUNK_BYTES):
                    yield await read(offset, min(CHUNK_BYTES, start + size - offset))

        with suppress(LidcError):
            await self._contents.receive(Account(attempt.home, attempt.home.org), outputs, pull)
            return True
        return False
