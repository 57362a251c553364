"""An attempt's life at its runner. No I/O: `step` applies an event to a record, and `actions` says what it calls for.

An attempt begins when `admission` accepts a grant. Each phase calls for one piece of work, which ends with the event
that leads to the next phase. The attempt is launched at most once. Whatever happens, it gets exactly one ending, and
its files stay until the home has what it wants of them.

    From        Work            Event       To          Remarks
    accepted    STAGE           Staged*     launching
    accepted    STAGE           Exited      aborted     Staging failed. Nothing was launched.
    accepted    ABORT           Exited      aborted     In place of STAGE, once the attempt is stopping.
    launching   LAUNCH          Launched    launched
    launching   LAUNCH          Exited      exited      The channel to an executor could not be opened.
    launched    FOLLOW          Exited      exited
    exited      DESCRIBE        Described*  ended       The same from aborted. Its room is free from here on.
    ended       REPORT_ENDING   Reported    reported
    reported    CLEAN_UP        CleanedUp*  settled     The record stays, so a repeated grant starts nothing.

Other events leave the phase as it is:

    In          Event               Effect
    accepted    StagingProgressed   News for the home. REPORT_NEWS is due until NewsHeard.
    launched    Queued, Started     The same.
    launched    NodeSilence         The same. While its node is silent, its lease is not renewed.
    not ended   LeaseUnrenewed      REPORT_NEWS is due, so that the home can say whether it still wants the attempt.
    launched    Withdraw            WITHDRAW takes it out of the backend's queue, unless it has started.
    unstarted   HandBack            Like Withdraw, or like Stop before the launch. The ending gives the cause.
    not ended   Stop*               ABORT or CANCEL. One that is launching is launched first, and then cancelled.
    ended       FilesLost*          The ending lists only what is left.

Only the events with a * are written to disk. So when the agent restarts, an attempt is back in the phase that
`stored_phase` gives, and the work of that phase is done again. No attempt comes back as launching: if the agent died
before the backend had it, FOLLOW finds no trace of it, and it is lost. An attempt with nothing to stage
(`launches_at_once`) is stored as launched when it is accepted, which saves a commit.

    launched    Restarted           An executor is stopped, since the pipe to its framework is gone.
    accepted    Restored*           It may have been launched after the backup was made, so it counts as launched.

`store` writes the new record, and only then does `driver` carry out its actions.
"""

import dataclasses
from enum import Enum, auto
from typing import Literal

from msgspec.structs import replace

from lidc_agent.backends.endings import CANCELLED
from lidc_agent.backends.interface import Exit
from lidc_agent.protocol.partitions import NO_BOOKING
from lidc_agent.protocol.placement import Outcome
from lidc_agent.runner.attempt import Attempt, Phase
from lidc_agent.runner.events import (
    CleanedUp,
    Described,
    Event,
    Exited,
    FilesLost,
    HandBack,
    Launched,
    LeaseUnrenewed,
    NewsHeard,
    NodeSilence,
    Queued,
    Reported,
    Restarted,
    Restored,
    Staged,
    StagingProgressed,
    Started,
    Stop,
    Withdraw,
)

StoredPhase = Literal["accepted", "launched", "ended", "settled"]
_STORED_PHASES: dict[Phase, StoredPhase] = {
    "accepted": "accepted",
    "aborted": "accepted",
    "launching": "launched",
    "launched": "launched",
    "exited": "launched",
    "ended": "ended",
    "reported": "ended",
    "settled": "settled",
}
# The most that an `Ending` can hold.
_MAX_RAN_S = 2**32


class Action(Enum):
    # Create its workspace, and fetch its inputs.
    STAGE = auto()
    # Interrupt the staging.
    ABORT = auto()
    LAUNCH = auto()
    # Wait for the backend to say that it is queued, has started, and has exited.
    FOLLOW = auto()
    CANCEL = auto()
    WITHDRAW = auto()
    # Record what it used, free its room, and list its log and outputs.
    DESCRIBE = auto()
    REPORT_NEWS = auto()
    REPORT_ENDING = auto()
    # Remove its workspace, and whatever the backend keeps of it.
    CLEAN_UP = auto()


def step(attempt: Attempt, event: Event) -> Attempt:
    """Return the attempt after the event: the very same object if the event is stale."""
    match attempt.phase, event:
        case "accepted", StagingProgressed(text, moved):
            return replace(attempt, staging=text, moved=moved, has_news=True)
        case "accepted", Staged(app, moved) if not attempt.stopping:
            return replace(attempt, phase="launching", app=app, staging="", moved=moved)
        case "accepted", Exited(exit):
            return _exit(attempt, "aborted", exit)
        case "accepted", Restored():
            return replace(attempt, phase="launched")
        case "launching", Launched():
            return replace(attempt, phase="launched")
        case "launched", Queued(reason):
            return replace(attempt, queued=reason[:1000], has_news=True)
        case "launched", Started():
            return replace(attempt, started=True, queued="", withdrawing=False, has_news=True)
        case "launching" | "launched", NodeSilence(silent) if silent != attempt.silent:
            return replace(attempt, silent=silent, has_news=True)
        case "launching" | "launched", Exited(exit):
            return _exit(attempt, "exited", exit)
        case "launched", Withdraw() if not attempt.started:
            return replace(attempt, withdrawing=True)
        case "accepted", HandBack(cause) if not attempt.stopping:
            return replace(attempt, stopping=True, stop_cause=cause)
        case "launching" | "launched", HandBack(cause) if not (
            attempt.started or attempt.stopping or attempt.stop_cause
        ):
            return replace(attempt, withdrawing=True, stop_cause=cause)
        case "launched", Restarted() if attempt.work.framework:
            return step(attempt, Stop("its agent restarted, which broke the connection to its framework"))
        case "aborted" | "exited", Described(ending):
            return replace(attempt, phase="ended", ending=ending)
        case "ended", FilesLost(ending):
            return replace(attempt, ending=ending)
        case "ended", Reported():
            return replace(attempt, phase="reported")
        case "reported", CleanedUp():
            return _settle(attempt)
        case _, LeaseUnrenewed() if attempt.ending is None:
            return replace(attempt, has_news=True)
        case _, NewsHeard(report) if report == attempt.report:
            return replace(attempt, has_news=False)
        # A repeated Stop is not stale, since the first may not have reached the disk.
        case _, Stop(cause, bars_job) if attempt.ending is None:
            if attempt.bars_job:  # The admin's reason stands, whoever else wants it stopped.
                return replace(attempt)
            return replace(attempt, stopping=True, stop_cause=cause, bars_job=bars_job)
    return attempt


def stored_phase(attempt: Attempt) -> StoredPhase:
    phase = _STORED_PHASES[attempt.phase]
    return "launched" if phase == "accepted" and attempt.launches_at_once else phase


def actions(attempt: Attempt) -> list[Action]:
    """What the record calls for. An action that is already under way is not begun again."""
    news = [Action.REPORT_NEWS] if attempt.has_news else []
    match attempt.phase:
        case "accepted":
            return [Action.ABORT if attempt.stopping else Action.STAGE, *news]
        case "launching":
            return [Action.LAUNCH]
        case "launched" if attempt.stopping:
            return [Action.CANCEL, Action.FOLLOW, *news]
        case "launched" if attempt.withdrawing:
            return [Action.WITHDRAW, Action.FOLLOW, *news]
        case "launched":
            return [Action.FOLLOW, *news]
        case "aborted" | "exited":
            return [Action.DESCRIBE, *news]
        case "ended":
            return [Action.REPORT_ENDING]
        case "reported":
            return [Action.CLEAN_UP]
        case "settled":
            return []


def _exit(attempt: Attempt, phase: Phase, exit: Exit) -> Attempt:
    is_unstarted = exit.outcome == "withdrawn" or (phase == "aborted" and exit.outcome == "cancelled")
    # After a restart, the backend takes our own cancel for someone else's.
    is_stopped = attempt.stopping and (exit.outcome == "cancelled" or exit.by_admin)
    if attempt.stop_cause and (is_unstarted or is_stopped):
        # The user did not cancel it, so the home may try again. That costs a retry unless it never started.
        outcome: Outcome = "withdrawn" if is_unstarted else "lost"
        by_admin = attempt.bars_job or (exit.by_admin and not attempt.stopping)
        exit = dataclasses.replace(exit, outcome=outcome, reason=attempt.stop_cause, by_admin=by_admin)
    elif attempt.stopping and (exit.outcome == "withdrawn" or exit.by_admin):
        exit = dataclasses.replace(exit, outcome="cancelled", reason=CANCELLED.reason, by_admin=False)
    elif attempt.bars_job and exit.outcome != "succeeded":
        # It ended otherwise first. Its owner must still learn why it may not come back.
        exit = dataclasses.replace(exit, reason=f"{attempt.stop_cause}; {exit.reason}", by_admin=True)
    limit_s = None if exit.is_billed else attempt.work.runtime_s
    ran_s = min(max(exit.ran_s, 0), limit_s or _MAX_RAN_S)
    if ran_s != exit.ran_s:
        exit = dataclasses.replace(exit, ran_s=ran_s)
    return replace(attempt, phase=phase, exit=exit, backend_id=exit.backend_id, silent=False)


def _settle(attempt: Attempt) -> Attempt:
    """A settled record is kept for good, so drop all that is large or private."""
    assert attempt.ending
    work = replace(
        attempt.work, values={}, inputs={}, certs=(), request_id=b"", grant=None, booking=NO_BOOKING
    )
    ending = replace(attempt.ending, outputs=None, log=None, log_text=b"", streams=None, output_bytes=b"")
    ending = replace(ending, partial=None, partial_note="")
    return replace(attempt, phase="settled", work=work, ending=ending)
