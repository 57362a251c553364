"""A job's life at its home. Events go in and actions come out; nothing here does I/O.

A job has at most one current attempt. One whose lease has run out becomes a spare, and the first result of any of
them is the job's. A final state never changes, and every attempt that is left over is then stopped.

    awaiting  ─InputsReady─▶ waiting                  its inputs have been made, or found
    waiting   ─CacheHit───▶ Completed                from the result cache
    waiting   ─InputsLost▶ Failed                   an input cannot be had
    waiting   ─Granted──▶ granted ─Accepted─▶ accepted ─Started─▶ started
    accepted  ─Queued───▶ queued  ─Started─▶ started       in the runner's own queue, from which it may move
    granted   ─Declined─▶ waiting                  costs no retry: the runner promises not to start it
    unstarted ─Ended(withdrawn)─▶ waiting          likewise
    any phase ─Ended────▶ Completed or Failed      by the program's own outcome
    any phase ─Ended(lost), LeaseExpired─▶ waiting       while retries last, else Failed
    waiting   ─SpareConfirmed─▶ the spare is current again
    not final ─Cancelled─▶ Cancelled               and the runner is told until it acknowledges
    not final ─Recovered─▶ missing                 from a copy or a backup; its attempts, and any GrantFound, are spares
    missing   ─SearchEnded──▶ waiting                  or Failed, if it must not start twice

A gang has parts in place of an attempt. Each is a job that is granted once, and never placed.

    waiting   ─GangGranted▶ has parts ─GangStarted─▶ Running
    has parts ─GangEnded▶ Completed, Failed, or waiting while retries last

The new record is written down before any of its actions is carried out.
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
    Queued,
    Recovered,
    SearchEnded,
    SpareConfirmed,
    Started,
    Stopped,
)
from lidc_agent.home.job import Attempt, JobRecord
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import Note, State
from lidc_agent.protocol.placement import AttemptId, Ending
from lidc_agent.protocol.terms import Rule

MAX_HISTORY = 40
# A job that has been handed back this often stays in the queue that it is in, and loses its turn at home.
MAX_RETURNS = 3
REMEMBERED_FAILURES = 8
NUMBERS_PER_EPOCH = 1000


class Action(Enum):
    PLACE = auto()
    SEND_GRANT = auto()
    SEND_STOP = auto()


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
        case InputsLost(reason) if job.waiting:
            return _finish(job, now, "Failed", reason)
        case CacheHit() if job.waiting:
            return _reuse(job, event, now)
        case Granted(runner, reservation, size, why, estimate) if job.waiting and not job.missing:
            key = AttemptId(job.id, job.base + job.grants + 1)
            attempt = Attempt(
                key, runner, reservation.nonce, size, "granted", estimate, now, reservation.instance
            )
            job = replace(job, attempt=attempt, grants=job.grants + 1, attempts=job.attempts + 1)
            told = f"granted to {runner}{f', for {size}' * (len(job.sizes) > 1)}: {why}"
            told += f"; {estimate}" * (estimate.total_s >= 1)
            return _note(replace(job, reason=f"granted to {runner}"), now, told)
        case GangGranted(parts, clusters) if job.waiting and not job.missing:
            job = replace(job, parts=parts, grants=job.grants + 1, attempts=job.attempts + 1)
            return _note(replace(job, reason=f"starting on {clusters}"), now, f"granted to {clusters}")
        case GangStarted() if job.parts and job.state == "Pending":
            job = replace(job, state="Running", reason=job.reason.replace("starting", "running", 1))
            return _note(job, now, "all its parts have started")
        case GangEnded() if job.parts and not job.final:
            return _disband(job, event, now)
        case Cancelled(reason) if not job.final:
            return _finish(job, now, "Cancelled", reason)
        case Stopped(number) if any(attempt.id.number == number for attempt in job.to_stop):
            return replace(job, to_stop=tuple(a for a in job.to_stop if a.id.number != number))
        case Recovered(reason, epoch) if not job.final:
            # One backup may be restored more than once.
            job = replace(job, base=job.base + NUMBERS_PER_EPOCH * (1 + epoch % 97))
            job = replace(job, attempt=None, spares=job.unended, recovered=True, missing=not job.parts)
            if job.parts:  # Each is looked for by itself.
                return job
            return _note(replace(job, reason=f"{reason}; looking for the job at the runners"), now, reason)
        case GrantFound(attempt) if not job.final:
            return _find(job, attempt, now)
        case SearchEnded(runner, ending) if job.missing and not job.final:
            return _give_up_looking(replace(job, missing=False), runner, ending, now)
        case Accepted() | Declined() | Queued() | Started() | Ended() | LeaseExpired() | SpareConfirmed():
            for attempt in job.unended:
                if attempt.id.number == event.number:
                    return (_step_current if attempt is job.attempt else _step_spare)(
                        job, attempt, event, now
                    )
    return job


def actions(job: JobRecord) -> list[Action]:
    """What the record calls for. It is the same after a restart, and each action is safe to repeat."""
    granting = not job.final and job.attempt is not None and job.attempt.phase == "granted"
    moving = (
        job.queued and job.request.is_plain and job.returns < MAX_RETURNS and not _may_have_had_its_start(job)
    )
    placing = (job.waiting and not (job.awaits or job.missing or job.part)) or moving
    due = {Action.PLACE: placing, Action.SEND_GRANT: granting, Action.SEND_STOP: bool(job.to_stop)}
    return [action for action, wanted in due.items() if wanted]


def note_inheritance(job: JobRecord, rule: Rule | None, now: float) -> JobRecord:
    """Say once in the job's history that it inherits a --require."""
    if rule is None or job.request.require:
        return job
    told = f"it has no --require of its own, so it inherits that of {rule.name}, whose outputs it reads: {rule.expr}"
    return job if any(note.text == told[:1000] for note in job.history) else _note(job, now, told)


def _step_current(job: JobRecord, attempt: Attempt, event: Event, now: float) -> JobRecord:
    runner = attempt.runner
    match event:
        case Ended(log=log) if job.final:
            return replace(job, attempt=replace(attempt, phase="ended"), log=log or job.log)
        case _ if job.final:
            return job
        case Accepted() if attempt.phase == "granted":
            return replace(job, attempt=replace(attempt, phase="accepted"), reason=f"starting on {runner}")
        case Declined(reason=reason) if attempt.phase == "granted":
            return _take_back(job, now, f"{runner} declined: {reason}")
        case Queued(reason=reason) if attempt.phase != "started":
            told = f"in the queue of {runner}: {reason}"
            if attempt.phase == "queued":
                return job if job.reason == told else replace(job, reason=told)
            return _note(replace(job, attempt=replace(attempt, phase="queued"), reason=told), now, told)
        case Ended(outcome="withdrawn", reason=reason) if attempt.phase != "started":
            return _take_back(job, now, f"{runner} handed it back unstarted: {reason}")
        case Started() if attempt.phase != "started":
            job = replace(job, attempt=replace(attempt, phase="started", since=now), state="Running")
            return _note(replace(job, reason=f"running on {runner}"), now, f"started on {runner}")
        case LeaseExpired(reason=reason) if job.attempts <= job.retries:
            job = replace(job, attempt=None, spares=(*job.spares, attempt), state="Pending")
            job = replace(job, failed_at=(*job.failed_at, runner)[-REMEMBERED_FAILURES:])
            return _note(job, now, f"{runner} may have failed: {reason}; trying again")
        case LeaseExpired(reason=reason):
            job = replace(job, to_stop=(*job.to_stop, attempt))
            return _retry(job, attempt, now, f"outcome unknown at {runner}: {reason}")
        case Ended() if _is_result(job, event):
            return _conclude(job, attempt, event, now)
        case Ended(outcome="failed", reason=reason, log=log):
            return _retry(replace(job, log=log or job.log), attempt, now, f"it failed on {runner}: {reason}")
        case Ended(reason=reason, log=log):
            job = replace(job, log=log or job.log, failed_at=(*job.failed_at, runner)[-REMEMBERED_FAILURES:])
            return _retry(job, attempt, now, f"{runner} failed: {reason}")
    return job


def _step_spare(job: JobRecord, spare: Attempt, event: Event, now: float) -> JobRecord:
    without, runner = replace(job, spares=tuple(a for a in job.spares if a is not spare)), spare.runner
    match event:
        case Ended(outcome="failed", reason=reason) if job.request.retry_failed and job.attempt:
            return _note(without, now, f"it failed on {runner}: {reason}")
        case Ended() if _is_result(job, event):
            return _conclude(replace(without, spares=without.unended), spare, event, now)
        case Ended(reason=reason):
            # Its grant may still be on its way.
            return _note(replace(without, to_stop=(*job.to_stop, spare)), now, f"over at {runner}: {reason}")
        case SpareConfirmed(started=started) if job.attempt is None:
            spare = replace(spare, phase="started" if started else "accepted")
            return _note(
                _resume(replace(without, missing=False, awaits=()), spare), now, f"found at {runner}"
            )
        case SpareConfirmed(started=False):
            told = f"{runner} is back, and has not started it; stopping it there"
            return _note(replace(without, to_stop=(*job.to_stop, spare)), now, told)
    return job


def _disband(job: JobRecord, event: GangEnded, now: float) -> JobRecord:
    if event.outcome == "succeeded":
        job = replace(job, exit_code=0, result=event.result, outputs=event.outputs)
        return _finish(job, now, "Completed", event.reason)
    if event.outcome == "cancelled":
        return _finish(job, now, "Cancelled", event.reason)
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


def _is_result(job: JobRecord, ended: Ended) -> bool:
    retried = job.request.retry_failed and job.attempts <= job.retries
    return ended.outcome == "succeeded" or (ended.outcome == "failed" and not retried)


def _conclude(job: JobRecord, attempt: Attempt, ended: Ended, now: float) -> JobRecord:
    job = replace(job, attempt=replace(attempt, phase="ended"), exit_code=ended.exit_code, log=ended.log)
    if ended.outcome == "failed":
        return _finish(replace(job, by_program=True), now, "Failed", _naming_column(job, ended.reason))
    job = replace(job, result=ended.result, outputs=ended.outputs, note=ended.note)
    job = replace(
        job, app_version=ended.app_version, app_digest=ended.app_digest, installation=ended.installation
    )
    return _complete(job, now, f"completed on {attempt.runner}")


def _reuse(job: JobRecord, event: CacheHit, now: float) -> JobRecord:
    earlier = event.earlier
    job = replace(job, made_by=event.maker, result=event.result, log=event.log)
    job = replace(job, exit_code=earlier.exit_code, outputs=earlier.outputs, note=earlier.note)
    job = replace(
        job, app_version=earlier.app_version, app_digest=earlier.app_digest, installation=earlier.installation
    )
    return _complete(job, now, f"the cached result of {event.source}, made on {event.maker}")


def _complete(job: JobRecord, now: float, reason: str) -> JobRecord:
    return _finish(job, now, "Completed", f"{reason}; {job.note}" if job.note else reason)


def _naming_column(job: JobRecord, reason: str) -> str:
    """A runner advises --time or --mem when such a limit ends a job, but a sheet's column overrides the flag."""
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
    return _finish(job, now, "Failed", cause + "; no retries are left" * job.request.is_plain)


def _resume(job: JobRecord, spare: Attempt) -> JobRecord:
    if spare.phase == "started":
        return replace(job, attempt=spare, state="Running", reason=f"running on {spare.runner}")
    return replace(job, attempt=spare, state="Pending", reason=f"starting on {spare.runner}")


def _take_back(job: JobRecord, now: float, told: str) -> JobRecord:
    if job.part or job.request.framework:  # Each was meant for that cluster alone.
        runners = (job.attempt.runner,) if job.attempt else ()
        return _finish(replace(job, attempt=None, failed_at=runners), now, "Failed", told)
    job = _note(replace(job, attempt=None, attempts=job.attempts - 1), now, told)
    return _unknown(job, now) if _may_have_had_its_start(job) else job


def _find(job: JobRecord, attempt: Attempt, now: float) -> JobRecord:
    number = attempt.id.number
    if any(known and known.id.number == number for known in (job.attempt, *job.spares, *job.to_stop)):
        return job
    grants = max(job.grants, number % NUMBERS_PER_EPOCH)
    job = replace(job, attempts=job.attempts + (grants > job.grants), grants=grants)
    sizes = tuple(dict.fromkeys((*job.sizes, attempt.size)))
    job = replace(job, spares=(*job.spares, attempt), sizes=sizes)
    return _note(job, now, f"{attempt.runner} has shown an earlier grant")


def _give_up_looking(
    job: JobRecord, runner: Principal | None, ending: Ending | None, now: float
) -> JobRecord:
    if runner and ending and ending.outcome == "cancelled":
        # Its owner may have cancelled it, so it is not run again.
        return _finish(job, now, "Failed", f"outcome unknown: its lost home had it stopped at {runner}")
    if runner and ending and ending.outcome == "failed" and not job.request.retry_failed:
        return _finish(
            replace(job, exit_code=ending.exit_code), now, "Failed", f"{ending.reason}, on {runner}"
        )
    done = runner and ending and ending.outcome == "succeeded"
    told = (
        f"it had succeeded on {runner}, but its results were lost with its home"
        if done
        else "no runner has it"
    )
    if _may_have_had_its_start(job) or job.attempts > job.retries:
        return _finish(job, now, "Failed", f"{told}; no retries are left") if done else _unknown(job, now)
    return _note(replace(job, state="Pending", reason=""), now, f"{told}; placing it again")


def _may_have_had_its_start(job: JobRecord) -> bool:
    """With retries, one more start does no harm."""
    return job.recovered and not job.retries


def _unknown(job: JobRecord, now: float) -> JobRecord:
    told = (
        "outcome unknown: its home was lost or restored, it may have started before, and no retries are left"
    )
    return _finish(job, now, "Failed", told)


def _finish(job: JobRecord, now: float, state: State, reason: str) -> JobRecord:
    job = replace(job, to_stop=(*job.to_stop, *job.unended), spares=(), missing=False)
    return _note(replace(job, state=state, reason=reason[:4000]), now, reason)


def _note(job: JobRecord, now: float, text: str) -> JobRecord:
    history = (*job.history, Note(now, text[:1000]))
    return replace(job, history=history if len(history) <= MAX_HISTORY else history[:1] + history[2:])
