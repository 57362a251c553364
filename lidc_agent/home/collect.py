"""Brings an ended attempt's log and outputs home. A job is Completed only once its results are here."""

from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import ExitStack, aclosing
from hashlib import sha256

from msgspec.structs import replace

from lidc_agent.errors import LidcError, Unreachable
from lidc_agent.home.accounting import Accounting
from lidc_agent.home.events import Ended, Event
from lidc_agent.home.job import Attempt, AttemptLog, JobRecord
from lidc_agent.home.lifecycle import step
from lidc_agent.home.scheduler.driver import SchedulerDriver
from lidc_agent.home.scheduler.events import AttemptEnded
from lidc_agent.home.store.jobs import JobStore
from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import Tasks
from lidc_agent.lake.contents import Content
from lidc_agent.lake.service import Lake
from lidc_agent.lake.space import Account
from lidc_agent.lake.steps import unseen
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.overlay.view import View
from lidc_agent.protocol import placement
from lidc_agent.protocol.calls import HOLD_S
from lidc_agent.protocol.data import JOBS, PARTIAL, RESULTS, Listing
from lidc_agent.protocol.jobs import MAX_OUTPUT_NAMES, STREAMS, LogFile, Stream
from lidc_agent.protocol.placement import (
    MAX_LOG_BYTES,
    MAX_OUTPUT_BYTES,
    MAX_PARTIAL_BYTES,
    MAX_PARTIAL_FILES,
    Collect,
    Collectable,
    Ending,
)
from lidc_agent.rpc.pipeline import Span
from lidc_agent.trust.keys import Untrusted
from lidc_agent.units import format_size


class Collector:
    def __init__(
        self,
        rpc: Rpc,
        view: View,
        jobs: JobStore,
        lake: Lake,
        accounting: Accounting,
        scheduler: SchedulerDriver,
    ) -> None:
        self._rpc = rpc
        self._view = view
        self._jobs = jobs
        self._lake = lake
        self._accounting = accounting
        self._scheduler = scheduler
        self._tasks = Tasks()

    async def close(self) -> None:
        await self._tasks.close()

    def end_at_once(self, attempt: Attempt, ending: Ending, progress: Sequence[Event]) -> bool:
        """End an attempt that has nothing to fetch, in the caller's transaction. Return whether it was such."""
        job = self._jobs[attempt.id.job]
        if _wanted(job, ending) or _wanted_partial(job, attempt, ending):
            return False
        self._commit(attempt, ending, *_ended(job, attempt, ending, {}), progress)
        return True

    async def collect(self, ended: Sequence[tuple[Attempt, Ending]]) -> None:
        """Begin, and wait a moment for the end. The runner reports again until its results are here."""
        for attempt, ending in ended:
            self._tasks.start(self._collect(attempt, ending), (attempt.id, attempt.runner))
        until = monotonic() + HOLD_S
        for attempt, _ in ended:
            await self._tasks.join((attempt.id, attempt.runner), max(0, until - monotonic()))

    async def _collect(self, attempt: Attempt, ending: Ending) -> None:
        job = self._jobs[attempt.id.job]
        try:
            with ExitStack() as held:
                try:
                    ending, fetched = await self._fetch(job, attempt, ending, held)
                except Untrusted as error:
                    damaged = Ended(attempt.id.number, "lost", f"its results were damaged: {error}")
                    self._commit(attempt, ending, damaged, {})
                except Unreachable:
                    # A retired runner can still report, but is never called. It would report for ever.
                    if not (cause := self._view.has_barred(attempt.runner)):
                        raise
                    self._commit(attempt, ending, *_ended(job, attempt, _without_files(ending, cause), {}))
                else:
                    self._commit(attempt, ending, *_ended(job, attempt, ending, fetched))
        except LidcError as error:
            text = f"ended on {attempt.runner}, but its results are not home yet: {error}"
            self._jobs.set_progress(job.id, text)

    async def _fetch(
        self, job: JobRecord, attempt: Attempt, ending: Ending, held: ExitStack
    ) -> tuple[Ending, dict[Collectable, Content]]:
        """`held` keeps the lake from evicting the files until they have names."""
        wanted = _wanted(job, ending)
        _check(wanted)

        async def receive(part: Collectable, listing: Listing) -> Content:
            async def pull(spans: Sequence[Span]) -> AsyncGenerator[bytes, None]:
                if part == "outputs" and len(ending.output_bytes) == listing.size_bytes:
                    yield b"".join(ending.output_bytes[start : start + size] for start, size in spans)
                    return
                ticket = await self._rpc.call(attempt.runner, placement.COLLECT, Collect(attempt.id, part))
                async with aclosing(self._rpc.fetch(attempt.runner, ticket, spans)) as pieces:
                    async for piece in pieces:
                        yield piece

            progress = self._show_progress(attempt, listing.size_bytes) if part == "outputs" else unseen
            # No reuse: a runner that only knew the hashes of one of the owner's files must not get it into a result.
            content = await self._lake.contents.receive(
                Account.of(job.owner), listing, pull, progress, reuse=False
            )
            held.enter_context(self._lake.cache.using(content.id))
            return content

        fetched = {part: await receive(part, listing) for part, listing in wanted.items()}
        if partial := _wanted_partial(job, attempt, ending):
            try:
                _check({"partial": partial})
                fetched["partial"] = await receive("partial", partial)
            except Unreachable:
                raise
            except LidcError as error:  # The job ends without them, as when its owner's quota is used up.
                ending = replace(ending, partial_note=f"its files were not kept: {error}"[:1000])
        return ending, fetched

    def _show_progress(self, attempt: Attempt, total_bytes: int) -> Callable[[int], None]:
        job_id, text = attempt.id.job, f"ended on {attempt.runner}; bringing its results home"
        done_bytes, shown_at = 0, monotonic()

        def progress(size_bytes: int) -> None:
            nonlocal done_bytes, shown_at
            done_bytes += size_bytes
            if monotonic() - shown_at >= 1 and total_bytes:
                shown_at = monotonic()
                percent = 100 * done_bytes // total_bytes
                self._jobs.set_progress(job_id, f"{text}: {percent} % of {format_size(total_bytes)}")

        if not self._jobs.progress(job_id).startswith("ended"):  # Keep the reason why an earlier try failed.
            self._jobs.set_progress(job_id, text)
        return progress

    def _commit(
        self,
        attempt: Attempt,
        ending: Ending,
        ended: Ended,
        files: dict[str, Content],
        progress: Sequence[Event] = (),
    ) -> None:
        # Another attempt may have ended the job meanwhile. Only the first one's outputs get a name in the lake.
        before = self._jobs[attempt.id.job]
        is_result = ended.outcome == "succeeded" and not before.final
        with self._jobs.transaction():
            job = self._jobs.apply(before.id, *progress, ended)
            if job is before:
                return
            for path, content in files.items():
                if is_result or path != ended.result:
                    self._lake.catalog.record(path, job.owner, content, job.inherited)
            self._accounting.ended(before, attempt, ending, is_result, self._jobs.now())
        # An admin's cancel says nothing of how the cluster treats other jobs.
        outcome = "cancelled" if ended.bars_job else ended.outcome
        self._scheduler.tell(AttemptEnded(job, attempt, outcome, ended.reason))


def _ended(
    job: JobRecord, attempt: Attempt, ending: Ending, fetched: dict[Collectable, Content]
) -> tuple[Ended, dict[str, Content]]:
    """The event for the job's record, and the files by their paths in the lake."""
    number, result = attempt.id.number, fetched.get("outputs")

    def path_of(part: Collectable) -> str:
        if part == "outputs":
            return f"{JOBS}/{job.id}/{number}/{RESULTS}"
        return f"{JOBS}/{job.id}/{number}{PARTIAL}" if part == "partial" else job.log_path(number, part)

    texts: dict[LogFile, bytes] = {"log": _short_log(ending)}
    texts.update({name: copy.text for name, copy in (ending.streams or {}).items()})
    entries = result.listing.entries[:MAX_OUTPUT_NAMES] if result else ()
    ended = Ended(
        attempt.id.number,
        ending.outcome,
        ending.reason,
        ending.exit_code,
        result=path_of("outputs") if result else None,
        outputs=tuple(entry.path for entry in entries),
        log=_attempt_log(job, attempt, ending),
        short_logs={job.log_path(number, name): text for name, text in texts.items() if text},
        note=ending.note,
        peak_memory_bytes=ending.peak_memory_bytes,
        cpu_seconds=ending.cpu_seconds,
        partial=path_of("partial") if "partial" in fetched else None,
        partial_note=ending.partial_note,
        app_version=ending.app_version,
        app_digest=ending.app,
        installation=ending.installation or b"",
        bars_job=ending.bars_job,
        ended_at=ending.ended_at,
        ran_s=ending.ran_s,
        out_of_memory=ending.out_of_memory,
    )
    return ended, {path_of(part): content for part, content in fetched.items()}


def _without_files(ending: Ending, cause: str) -> Ending:
    """The attempt as lost, with only the logs that came with its report."""
    log = ending.log if _short_log(ending) else None
    streams = {
        name: copy for name, copy in (ending.streams or {}).items() if copy.text or (log and not copy.listing)
    }
    note = f"its files were not kept: {cause}"[:1000] if ending.partial else ""
    ending = replace(ending, outcome="lost", reason=cause, exit_code=None, partial_note=note)
    if log == ending.log and len(streams) == len(ending.streams or ()):
        return ending
    streams_cut = f"it could not be fetched from its cluster: {cause}"[:200]
    return replace(ending, log=log, streams=streams, streams_cut=streams_cut)


def _attempt_log(job: JobRecord, attempt: Attempt, ending: Ending) -> AttemptLog | None:
    if not (ending.log or ending.streams or ending.streams_cut):
        return None
    streams: dict[Stream, LogFile] | None = None
    if ending.streams is not None:
        streams = {
            name: name if copy.text or copy.listing else "log" for name, copy in ending.streams.items()
        }
    ordinal = attempt.ordinal or job.attempts
    return AttemptLog(attempt.id.number, ordinal, ending.log is not None, streams, ending.streams_cut)


def _wanted(job: JobRecord, ending: Ending) -> dict[Collectable, Listing]:
    """What must be fetched from the runner."""
    parts: list[Collectable] = [*STREAMS] if _short_log(ending) else ["log", *STREAMS]
    if ending.outcome == "succeeded" and not job.final:
        parts.append("outputs")
    listings = {part: ending.listing_of(part) for part in parts}
    return {
        part: found for part, found in listings.items() if found and (found.entries or found.empty_folders)
    }


def _wanted_partial(job: JobRecord, attempt: Attempt, ending: Ending) -> Listing | None:
    """Only the job's last attempt leaves its files: not one that is tried again, nor one that another has replaced."""
    if not (ending.partial and ending.partial.entries) or ending.outcome not in ("failed", "cancelled"):
        return None
    after = step(job, _ended(job, attempt, ending, {})[0], 0.0)
    is_last = after.final and after.attempt is not None and after.attempt.id == attempt.id
    return ending.partial if is_last and after.state != "Completed" else None


def _short_log(ending: Ending) -> bytes:
    """The whole log, if it came with the report."""
    is_whole = ending.log and [entry.chunks for entry in ending.log.entries] == [
        sha256(ending.log_text).digest()
    ]
    return ending.log_text if is_whole else b""


def _check(wanted: dict[Collectable, Listing]) -> None:
    for part, listing in wanted.items():
        if listing.folder != (part in ("outputs", "partial")):
            raise Untrusted("it listed them wrongly")
        most_bytes = {"outputs": MAX_OUTPUT_BYTES, "partial": MAX_PARTIAL_BYTES}.get(part, MAX_LOG_BYTES)
        is_crowded = (
            part == "partial" and len(listing.entries) + len(listing.empty_folders) > MAX_PARTIAL_FILES
        )
        if listing.size_bytes > most_bytes or is_crowded:
            raise Untrusted("they are larger than a runner may send")
