"""A job's life at its home. No I/O: `step` applies an event to a record, and `actions` says what a record calls for.

A job has at most one current attempt. When that attempt's lease expires it becomes a *spare*: it may still be
running, and the first result of any attempt is the job's. A final state never changes. Once the job has one, every
attempt that is left is stopped.

A job is *waiting* while it has no current attempt. It is *awaiting* if it also lacks inputs (`awaits`). The other
words in the table are the current attempt's `phase`; *unstarted* is any before "started". Users see all these as
Pending, apart from "started", which is Running.

    From        Event             To           Remarks
    awaiting    InputsReady       waiting
    waiting     InputsLost        Failed
    waiting     CacheHit          Completed
    waiting     Granted           granted
    granted     Accepted          accepted
    granted     Declined          waiting      Costs no retry, since the runner promises not to start it.
    accepted    Queued            queued       In the runner's own queue. It may still move elsewhere.
    unstarted   Started           started
    unstarted   Ended(withdrawn)  waiting      Costs no retry.
    any         Ended             Completed    Or Failed, by the program's own outcome.
    any         Ended(lost)       waiting      Or Failed, if no retries are left.
    any         Ended(failed)     waiting      With twice the memory, if it ran out and --max-mem allows more.
    any         LeaseExpired      waiting      The same. The attempt becomes a spare.
    any         NodeSilence       as before    The runner has lost touch with the attempt's node, or regained it.
    waiting     SpareConfirmed    as before    The spare is the current attempt again.
    not final   Cancelled         Cancelled    The runner is told until it acknowledges (Stopped).

After its home was lost, a job's record may be out of date, so the runners are asked first:

    not final   Recovered         missing      Its attempts become spares.
    not final   GrantFound                     A runner has shown an attempt, which becomes a spare.
    missing     SearchEnded       waiting      Or Failed, if it must not start twice.

A gang has parts in place of an attempt. Each part is a job of its own, which is granted once and never placed.

    waiting     GangGranted       has parts
    has parts   GangStarted       Running
    has parts   GangEnded         Completed    Or Failed, or waiting while retries last.

`store.jobs` writes the new record, and only then does `driver` carry out its actions.
"""

from enum import Enum, auto

from msgspec.structs import replace

from lidc_agent.home.events import (
    Accepted,
    AddedToBatch,
    CacheHit,
    Cancelled,
    Declined,
    Ended,
    Event,
    GangEnded,
    GangGranted,
    GangStarted,
    Granted,
    GrantFound,
    InputsLost,
    InputsReady,
    LeaseExpired,
    NodeSilence,
    Queued,
    Recovered,
    Retried,
    SearchEnded,
    ShortLogDropped,
    SpareConfirmed,
    Started,
    Stopped,
)
from lidc_agent.home.job import Attempt, AttemptLog, Bar, JobRecord, RunTimes
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import Note, State
from lidc_agent.protocol.placement import AttemptId, Ending
from lidc_agent.protocol.terms import Rule
from lidc_agent.units import MIB, format_size

MAX_HISTORY = 40
# A job that has come back this often no longer moves out of a runner's queue, and loses its place in ours.
MAX_RETURNS = 3
REMEMBERED_FAILURES = 8
# A cluster that a job has forgotten still declines it.
REMEMBERED_BARS = 32
NUMBERS_PER_EPOCH = 1000


class Action(Enum):
    # Wait for the jobs and datasets that its inputs come from.
    AWAIT_INPUTS = auto()
    # Answer it from the result cache, or find it a cluster.
    PLACE = auto()
    SEND_GRANT = auto()
    RENEW_LEASES = auto()
    SEND_STOP = auto()
    # Tell the jobs that wait for its outputs.
    WAKE_DEPENDENTS = auto()
    # Make a gang's parts end together.
    WATCH_GANG = auto()
    # Cancel an executor whose framework has gone.
    WATCH_FRAMEWORK = auto()
    # Keep track of which recovered jobs are still missing.
    WATCH_RECOVERY = auto()


def step(job: JobRecord, event: Event, now: float) -> JobRecord:
    """Return the job after the event: the very same object if the event is stale or repeated."""
    match event:
        case InputsReady(inputs) if job.waiting and job.awaits:
            job = _note(
                replace(job, inputs=inputs, awaits=()), now, "the inputs that it waited for are ready"
            )
            return note_inheritance(job, job.inherited_require, now)
        case AddedToBatch(batch) if batch not in job.batches:
            return replace(job, later_batches=(*job.later_batches, batch))
        case Retried(retry_id) if job.final and not job.retried_as:
            return replace(job, retried_as=retry_id)
        case InputsLost(reason) if job.waiting:
            return _finish(job, now, "Failed", reason)
        case CacheHit() if job.waiting:
            return _reuse(job, event, now)
        case Granted() if job.waiting and not job.missing:
            return _grant(job, event, now)
        case GangGranted(parts, clusters) if job.waiting and not job.missing:
            job = replace(job, parts=parts, grants=job.grants + 1, attempts=job.attempts + 1)
            return _note(replace(job, reason=f"starting on {clusters}"), now, f"granted to {clusters}")
        case GangStarted() if job.parts and job.state == "Pending":
            job = replace(job, state="Running", reason=job.reason.replace("starting", "running", 1))
            return _note(job, now, "all its parts have started")
        case GangEnded() if job.parts and not job.final:
            return _end_gang(job, event, now)
        case ShortLogDropped(path) if job.log_text and job.log == path:
            return replace(job, log_text=b"")
        case ShortLogDropped(path) if path in job.other_log_texts:
            return replace(job, other_log_texts={k: v for k, v in job.other_log_texts.items() if k != path})
        case Cancelled(reason) if not job.final:
            return _finish(job, now, "Cancelled", reason)
        case Stopped(number) if any(attempt.id.number == number for attempt in job.to_stop):
            return replace(job, to_stop=tuple(a for a in job.to_stop if a.id.number != number))
        case Recovered(reason, epoch) if not job.final:
            # One backup may be restored twice, and the two must not use the same numbers. Epochs can be huge, so
            # only a remainder counts. If two agree, the runner answers the new grant as it did the old one.
            job = replace(job, base=job.base + NUMBERS_PER_EPOCH * (1 + epoch % 97))
            job = replace(job, attempt=None, spares=job.unended, recovered=True, missing=not job.parts)
            if job.parts:  # Each part is looked for by itself.
                return job
            return _note(replace(job, reason=f"{reason}; looking for the job at the runners"), now, reason)
        case GrantFound(attempt) if not job.final:
            # The grant's inputs may have been lost with the home, so `awaits` stays, and a retry finds them again.
            return _add_found_attempt(job, attempt, now)
        case SearchEnded(runner, ending) if job.missing and not job.final:
            return _end_search(replace(job, missing=False), runner, ending, now)
        case (
            Accepted()
            | Declined()
            | Queued()
            | Started()
            | Ended()
            | LeaseExpired()
            | SpareConfirmed()
            | NodeSilence()
        ):
            for attempt in job.unended:
                if attempt.id.number == event.number:
                    if isinstance(event, Ended) and event.bars_job:
                        job = _barred(job, (Bar(attempt.runner, event.reason[:500]),))
                    if isinstance(event, Ended) and event.ran_s:
                        job = replace(job, ran=_run_times(job, event, now))
                    step_attempt = _step_current if attempt is job.attempt else _step_spare
                    return step_attempt(job, attempt, event, now)
    return job


def actions(job: JobRecord) -> list[Action]:
    """What the record calls for. That is the same after a restart, and each action is safe to repeat."""
    is_placeable = job.waiting and not (job.awaits or job.missing or job.part)
    may_move = job.queued and job.request.is_plain and job.returns < MAX_RETURNS and not job.awaits
    due = {
        Action.AWAIT_INPUTS: job.awaits and job.waiting,
        Action.PLACE: is_placeable or (may_move and not _may_have_had_its_start(job)),
        Action.SEND_GRANT: job.attempt and job.attempt.phase == "granted" and not job.final,
        Action.RENEW_LEASES: job.unended and not job.final,
        Action.SEND_STOP: job.to_stop,
        Action.WAKE_DEPENDENTS: job.final,
        Action.WATCH_GANG: job.request.gang,
        Action.WATCH_FRAMEWORK: job.request.framework,
        Action.WATCH_RECOVERY: job.recovered,
    }
    return [action for action, is_due in due.items() if is_due]


def note_inheritance(job: JobRecord, rule: Rule | None, now: float) -> JobRecord:
    """Say once in the job's history that it inherits a --require."""
    if rule is None or job.request.require:
        return job
    text = f"it has no --require of its own, so it inherits that of {rule.name}, whose outputs it reads: {rule.expr}"
    return job if any(note.text == text[:1000] for note in job.history) else _note(job, now, text)


def _grant(job: JobRecord, event: Granted, now: float) -> JobRecord:
    runner, slot = event.runner, event.slot
    key = AttemptId(job.id, job.base + job.grants + 1)
    attempt = Attempt(key, runner, slot.nonce, event.size, "granted", event.estimate, now, slot.instance)
    attempt = replace(attempt, ordinal=job.attempts + 1)
    job = replace(job, peak_memory_bytes=None, cpu_seconds=None, partial=None, partial_note="")
    job = replace(
        job, attempt=attempt, grants=job.grants + 1, attempts=job.attempts + 1, reason=f"granted to {runner}"
    )
    size = f", for {event.size}" if len(job.sizes) > 1 else ""
    estimate = f"; {event.estimate}" if event.estimate.total_s >= 1 else ""
    return _note(job, now, f"granted to {runner}{size}: {event.why}{estimate}")


def _step_current(job: JobRecord, attempt: Attempt, event: Event, now: float) -> JobRecord:
    runner = attempt.runner
    match event:
        case Ended() if job.final:
            return _with_remains(replace(job, attempt=replace(attempt, phase="ended")), event)
        case _ if job.final:
            return job
        case Accepted() if attempt.phase == "granted":
            return replace(job, attempt=replace(attempt, phase="accepted"), reason=f"starting on {runner}")
        case Declined(reason=reason) if attempt.phase == "granted":
            return _take_back(job, now, f"{runner} declined: {reason}")
        case Queued(reason=reason) if attempt.phase != "started":
            text = f"in the queue of {runner}: {reason}"
            if attempt.phase == "queued":
                return job if job.reason == text else replace(job, reason=text)
            return _note(replace(job, attempt=replace(attempt, phase="queued"), reason=text), now, text)
        case Ended(outcome="withdrawn", reason=reason) if attempt.phase != "started":
            return _take_back(job, now, f"{runner} handed it back unstarted: {reason}")
        case Started() if attempt.phase != "started":
            job = replace(job, attempt=replace(attempt, phase="started", since=now), state="Running")
            return _note(replace(job, reason=f"running on {runner}"), now, f"started on {runner}")
        case NodeSilence(silent=silent) if silent != attempt.silent:
            text = f"its node at {runner} is {'not ready' if silent else 'ready again'}"
            return _note(replace(job, attempt=replace(attempt, silent=silent)), now, text)
        case LeaseExpired(reason=reason) if job.attempts <= job.retries:
            job = replace(job, attempt=None, spares=(*job.spares, attempt), state="Pending")
            job = replace(job, failed_at=(*job.failed_at, runner)[-REMEMBERED_FAILURES:])
            return _note(job, now, f"{runner} may have failed: {reason}; trying again")
        case LeaseExpired(reason=reason):
            job = replace(job, to_stop=(*job.to_stop, attempt))
            return _retry(job, attempt, now, f"outcome unknown at {runner}: {reason}")
        case Ended(outcome="failed", out_of_memory=True) if more_mib := job.more_memory_mib(attempt.size):
            # Its spares would run out too.
            job = replace(
                _with_remains(job, event), attempt=None, spares=(), to_stop=(*job.to_stop, *job.spares)
            )
            return _enlarge(job, now, more_mib, f"it ran out of memory on {runner}")
        case Ended() if _is_result(job, event):
            return _conclude(job, attempt, event, now)
        case Ended(outcome="failed", reason=reason):
            return _retry(_with_remains(job, event), attempt, now, f"it failed on {runner}: {reason}")
        case Ended(reason=reason):
            job = replace(
                _with_remains(job, event), failed_at=(*job.failed_at, runner)[-REMEMBERED_FAILURES:]
            )
            verb = "stopped it" if event.bars_job else "failed"
            return _retry(job, attempt, now, f"{runner} {verb}: {reason}")
    return job


def _step_spare(job: JobRecord, spare: Attempt, event: Event, now: float) -> JobRecord:
    if isinstance(event, Ended):
        job = _keeping_log(job, event.log, event.short_logs, job.log)
    without, runner = replace(job, spares=tuple(a for a in job.spares if a is not spare)), spare.runner
    match event:
        case Ended(outcome="failed", reason=reason) if job.request.retry_failed and job.attempt:
            return _note(without, now, f"it failed on {runner}: {reason}")
        case Ended(outcome="failed", out_of_memory=True) if job.more_memory_mib(spare.size):
            # The job may be about to be granted in its present size, so that changes only with its current attempt.
            return _note(without, now, f"it ran out of memory on {runner}")
        case Ended() if _is_result(job, event):
            return _conclude(replace(without, spares=without.unended), spare, event, now)
        case Ended(reason=reason):
            # It is stopped as well, since its grant may still be on its way to the runner.
            return _note(replace(without, to_stop=(*job.to_stop, spare)), now, f"over at {runner}: {reason}")
        case SpareConfirmed(started=started) if job.attempt is None:
            spare = replace(spare, phase="started" if started else "accepted", silent=False)
            return _note(_resume(replace(without, missing=False), spare), now, f"found at {runner}")
        case SpareConfirmed(started=False):
            text = f"{runner} is back, and has not started it; stopping it there"
            return _note(replace(without, to_stop=(*job.to_stop, spare)), now, text)
    return job


def _enlarge(job: JobRecord, now: float, memory_mib: int, cause: str) -> JobRecord:
    sizes = dict.fromkeys(
        replace(
            size, resources=replace(size.resources, memory_mib=max(size.resources.memory_mib, memory_mib))
        )
        for size in job.sizes
    )
    job = replace(job, sizes=tuple(sizes), enlargements=job.enlargements + 1, state="Pending")
    return _note(job, now, f"{cause}; trying again with {format_size(memory_mib * MIB)}")


def _run_times(job: JobRecord, ended: Ended, now: float) -> RunTimes:
    """The runner's clock may be wrong, so the run is moved to lie between the job's submission and now."""
    ended_at = min(now, max(ended.ended_at or now, job.submitted_at + ended.ran_s))
    return RunTimes(ended.number, max(job.submitted_at, ended_at - ended.ran_s), ended_at)


def _barred(job: JobRecord, bars: tuple[Bar, ...]) -> JobRecord:
    return replace(job, bars=(*job.bars, *bars)[-REMEMBERED_BARS:]) if bars else job


def _end_gang(job: JobRecord, event: GangEnded, now: float) -> JobRecord:
    job = _barred(job, event.bars)
    if event.outcome == "succeeded":
        job = replace(job, exit_code=0, result=event.result, outputs=event.outputs)
        return _finish(job, now, "Completed", event.reason)
    if event.outcome == "cancelled":
        return _finish(job, now, "Cancelled", event.reason)
    if event.out_of_memory and (more_mib := job.more_memory_mib(job.size)):
        return _enlarge(replace(job, parts=()), now, more_mib, "a part ran out of memory")
    if event.outcome == "failed" and not (job.request.retry_failed and job.attempts <= job.retries):
        return _finish(replace(job, exit_code=event.exit_code), now, "Failed", event.reason)
    # A cluster's first decline is free. Other parts may have started, so with no retries even that ends it.
    is_first = not set(event.failed_at) & set(job.failed_at) and job.returns < REMEMBERED_FAILURES
    if event.outcome == "withdrawn" and is_first and job.retries:
        job = replace(job, attempts=job.attempts - 1)
    if job.attempts > job.retries:
        return _finish(job, now, "Failed", f"{event.reason}; no retries are left")
    failed_at = (*job.failed_at, *event.failed_at)[-REMEMBERED_FAILURES:]
    return _note(
        replace(job, parts=(), state="Pending", failed_at=failed_at), now, f"{event.reason}; trying again"
    )


def _with_remains(job: JobRecord, ended: Ended) -> JobRecord:
    """Keep what the attempt printed, used and left."""
    job = replace(job, peak_memory_bytes=ended.peak_memory_bytes, cpu_seconds=ended.cpu_seconds)
    job = replace(job, partial=ended.partial, partial_note=ended.partial_note)
    return _keeping_log(job, ended.log, ended.short_logs, _merged_path(job, ended.log) or job.log)


def _merged_path(job: JobRecord, log: AttemptLog | None) -> str | None:
    return job.log_path(log.number, "log") if log and log.has_log else None


def _keeping_log(
    job: JobRecord, log: AttemptLog | None, short_logs: dict[str, bytes], shown: str | None
) -> JobRecord:
    """Add an attempt's log to those of the others. `shown` is the path of the one that `lidc logs` prints."""
    logs = {kept.number: kept for kept in (*job.attempt_logs, job.latest_log, log) if kept}
    texts = job.short_logs | short_logs
    text = texts.pop(shown or "", b"")
    return replace(job, log=shown, log_text=text, attempt_logs=tuple(logs.values()), other_log_texts=texts)


def _is_result(job: JobRecord, ended: Ended) -> bool:
    retried = job.request.retry_failed and job.attempts <= job.retries
    return ended.outcome == "succeeded" or (ended.outcome == "failed" and not retried)


def _conclude(job: JobRecord, attempt: Attempt, ended: Ended, now: float) -> JobRecord:
    job = replace(job.as_read_by(attempt), attempt=replace(attempt, phase="ended"), exit_code=ended.exit_code)
    # If this attempt printed nothing, an earlier one's log must not pass for its own.
    job = _with_remains(_keeping_log(job, None, {}, None), ended)
    if ended.outcome == "failed":
        job = replace(job, by_program=True, out_of_memory=ended.out_of_memory)
        return _finish(job, now, "Failed", _naming_column(job, ended.reason))
    job = replace(job, result=ended.result, outputs=ended.outputs, note=ended.note)
    job = replace(
        job, app_version=ended.app_version, app_digest=ended.app_digest, installation=ended.installation
    )
    return _complete(job, now, f"completed on {attempt.runner}")


def _reuse(job: JobRecord, event: CacheHit, now: float) -> JobRecord:
    earlier = event.earlier
    job = replace(job, made_by=event.maker, result=event.result)
    job = _keeping_log(job, event.log, event.short_logs, _merged_path(job, event.log))
    job = replace(job, exit_code=earlier.exit_code, outputs=earlier.outputs, note=earlier.note)
    job = replace(
        job, app_version=earlier.app_version, app_digest=earlier.app_digest, installation=earlier.installation
    )
    return _complete(job, now, f"the cached result of {event.source}, made on {event.maker}")


def _complete(job: JobRecord, now: float, reason: str) -> JobRecord:
    return _finish(job, now, "Completed", f"{reason}; {job.note}" if job.note else reason)


def _naming_column(job: JobRecord, reason: str) -> str:
    """A runner advises --time or --mem when such a limit ends a job, but a sheet's column overrides the flag."""
    if job.enlargements:
        reason = reason.replace("ask for more with --mem", "allow more with --max-mem")
    for key, header in job.sample.columns.items() if job.sample else ():
        reason = reason.replace(
            f"ask for more with --{key}",
            f"the sheet's column {header!r} set that limit. Raise it there, or ignore the column with --column {key}=",
        )
    return reason


def _retry(job: JobRecord, attempt: Attempt, now: float, cause: str) -> JobRecord:
    if job.attempts <= job.retries:
        return _note(replace(job, attempt=None, state="Pending"), now, f"{cause}; trying again")
    if job.spares:
        last = job.spares[-1]
        job = _resume(replace(job, spares=job.spares[:-1]), last)
        return _note(job, now, f"{cause}; waiting for the earlier attempt at {last.runner}")
    job = replace(job, attempt=replace(attempt, phase="ended"))
    return _finish(job, now, "Failed", f"{cause}; no retries are left" if job.request.is_plain else cause)


def _resume(job: JobRecord, spare: Attempt) -> JobRecord:
    if spare.phase == "started":
        return replace(job, attempt=spare, state="Running", reason=f"running on {spare.runner}")
    return replace(job, attempt=spare, state="Pending", reason=f"starting on {spare.runner}")


def _take_back(job: JobRecord, now: float, text: str) -> JobRecord:
    if job.part or job.request.framework:  # These were meant for that cluster alone.
        runners = (job.attempt.runner,) if job.attempt else ()
        return _finish(replace(job, attempt=None, failed_at=runners), now, "Failed", text)
    job = _note(replace(job, attempt=None, attempts=job.attempts - 1), now, text)
    return _unknown(job, now) if _may_have_had_its_start(job) else job


def _add_found_attempt(job: JobRecord, attempt: Attempt, now: float) -> JobRecord:
    number = attempt.id.number
    if any(known and known.id.number == number for known in (job.attempt, *job.spares, *job.to_stop)):
        return job
    grants = max(job.grants, number % NUMBERS_PER_EPOCH)
    job = replace(job, attempts=job.attempts + (grants > job.grants), grants=grants)
    sizes = tuple(dict.fromkeys((*job.sizes, attempt.size)))
    job = replace(job.as_read_by(attempt) if job.awaits else job, spares=(*job.spares, attempt), sizes=sizes)
    return _note(job, now, f"{attempt.runner} has shown an earlier grant")


def _end_search(job: JobRecord, runner: Principal | None, ending: Ending | None, now: float) -> JobRecord:
    if runner and ending and ending.outcome == "cancelled":
        # Its owner may have cancelled it, so it is not run again.
        return _finish(job, now, "Failed", f"outcome unknown: its lost home had it stopped at {runner}")
    if runner and ending and ending.outcome == "failed" and not job.request.retry_failed:
        return _finish(
            replace(job, exit_code=ending.exit_code), now, "Failed", f"{ending.reason}, on {runner}"
        )
    done = runner and ending and ending.outcome == "succeeded"
    text = (
        f"it had succeeded on {runner}, but its results were lost with its home"
        if done
        else "no runner has it"
    )
    if _may_have_had_its_start(job) or job.attempts > job.retries:
        return _finish(job, now, "Failed", f"{text}; no retries are left") if done else _unknown(job, now)
    return _note(replace(job, state="Pending", reason=""), now, f"{text}; placing it again")


def _may_have_had_its_start(job: JobRecord) -> bool:
    """A recovered job may have started unknown to us. That matters only if it must not start twice."""
    return job.recovered and not job.retries


def _unknown(job: JobRecord, now: float) -> JobRecord:
    text = (
        "outcome unknown: its home was lost or restored, it may have started before, and no retries are left"
    )
    return _finish(job, now, "Failed", text)


def _finish(job: JobRecord, now: float, state: State, reason: str) -> JobRecord:
    job = replace(job, to_stop=(*job.to_stop, *job.unended), spares=(), missing=False)
    return _note(replace(job, state=state, reason=reason[:4000]), now, reason)


def _note(job: JobRecord, now: float, text: str) -> JobRecord:
    history = (*job.history, Note(now, text[:1000]))
    return replace(job, history=history if len(history) <= MAX_HISTORY else history[:1] + history[2:])
