"""An attempt's state machine, fed with events. Nothing here does I/O."""

from pathlib import Path
from random import Random

import pytest
from msgspec.structs import replace

from lidc_agent.backends.interface import Exit, Workspace
from lidc_agent.protocol.identity import Org, Principal
from lidc_agent.protocol.placement import AttemptId, Ending, Moved
from lidc_agent.protocol.resources import Resources
from lidc_agent.runner import events
from lidc_agent.runner.attempt import Attempt, Work
from lidc_agent.runner.events import Durability
from lidc_agent.runner.lifecycle import Action, actions, step, stored_phase

ORG = Org("a", "sha256:" + "0" * 64)
HOME, OWNER = Principal(ORG, "agent", "main"), Principal(ORG, "user", "ada")
WORK = Work(OWNER, "work", bytes(32), (), {"text": ("secret",)}, {}, Resources(1, 64), 60)
ACCEPTED = Attempt(AttemptId("aaaaaa-" + "a" * 16, 1), HOME, WORK, Workspace(Path("unused")))
STAGED = events.Staged(app=None, moved=Moved(5, 1.0))
CANCELLED = events.Exited(Exit("cancelled", "cancelled"))
LIFE = [
    STAGED,
    events.Launched(),
    events.Exited(Exit("succeeded", "exited with status 0", 0)),
    events.Described(Ending("succeeded", "exited with status 0", 0, log_text=b"hello")),
    events.Reported(),
    events.CleanedUp(),
]
OTHERS = [
    events.StagingProgressed("5 %", Moved()),
    events.Queued("the nodes are full"),
    events.Started(),
    events.Withdraw(),
    events.Stop(),
    events.Restarted(),
    events.FilesLost(Ending("lost", "purged")),
]


def after(*happenings, attempt=ACCEPTED):
    for event in happenings:
        attempt = step(attempt, event)
    return attempt


def test_each_phase_calls_for_the_work_that_leads_to_the_next():
    assert [actions(after(*LIFE[:count])) for count in range(len(LIFE) + 1)] == [
        [Action.STAGE],
        [Action.LAUNCH],
        [Action.FOLLOW],
        [Action.DESCRIBE],
        [Action.REPORT_ENDING],
        [Action.CLEAN_UP],
        [],
    ]


@pytest.mark.parametrize("count", range(1, len(LIFE) + 1))
def test_a_repeated_event_is_stale(count):
    attempt = after(*LIFE[:count])
    assert all(step(attempt, event) is attempt for event in LIFE[:count])


def test_a_settled_record_keeps_the_outcome_but_no_parameters_or_log():
    settled = after(*LIFE)
    assert (settled.ending.outcome, settled.ending.log_text, settled.work.values) == ("succeeded", b"", {})


def test_an_attempt_that_is_stopped_while_staging_is_never_launched():
    attempt = after(events.Stop(), STAGED)
    assert actions(attempt) == [Action.ABORT]
    assert actions(step(attempt, CANCELLED)) == [Action.DESCRIBE]


def test_a_stop_during_the_launch_waits_until_the_backend_has_the_attempt():
    attempt = after(STAGED, events.Stop())
    assert actions(attempt) == [Action.LAUNCH]
    assert actions(step(attempt, events.Launched())) == [Action.CANCEL, Action.FOLLOW]


@pytest.mark.parametrize(
    ("before", "cause", "outcome"),
    [
        ([], "", "cancelled"),
        ([], "leaving", "withdrawn"),
        (LIFE[:2], "", "cancelled"),
        (LIFE[:2], "leaving", "lost"),
    ],
)
def test_a_stop_by_this_cluster_costs_a_retry_only_after_the_launch(before, cause, outcome):
    attempt = after(*before, events.Stop(cause), CANCELLED)
    assert attempt.exit == Exit(outcome, cause or "cancelled")


def test_a_result_that_beats_the_stop_stands():
    assert after(*LIFE[:2], events.Stop("leaving"), LIFE[2]).exit.outcome == "succeeded"


def test_only_an_unstarted_attempt_is_withdrawn():
    queued = after(*LIFE[:2], events.Queued("full"), events.Withdraw())
    assert Action.WITHDRAW in actions(queued)
    assert Action.WITHDRAW not in actions(after(events.Started(), events.Withdraw(), attempt=queued))


def test_news_is_reported_until_the_home_has_heard_the_latest():
    queued = after(*LIFE[:2], events.Queued("full"))
    started = after(events.Started(), events.NewsHeard(queued.report), attempt=queued)
    assert Action.REPORT_NEWS in actions(started)
    assert actions(step(started, events.NewsHeard(started.report))) == [Action.FOLLOW]


@pytest.mark.parametrize(("ran_s", "counted_s"), [(-5, 0), (30, 30), (1e9, 60)])
def test_the_run_time_stays_within_the_time_limit(ran_s, counted_s):
    assert after(*LIFE[:2], events.Exited(Exit("failed", "", ran_s=ran_s))).exit.ran_s == counted_s


def test_a_restart_stops_only_executors():
    job = after(*LIFE[:2])
    executor = replace(job, work=replace(WORK, framework="pool"))
    assert step(job, events.Restarted()) is job
    assert Action.CANCEL in actions(step(executor, events.Restarted()))


def test_an_attempt_from_a_backup_is_not_launched():
    assert actions(step(ACCEPTED, events.Restored())) == [Action.FOLLOW]


def test_no_order_of_events_and_restarts_launches_twice_or_after_a_stop():
    for seed in range(300):
        random, attempt, on_disk, launches = Random(seed), ACCEPTED, ACCEPTED, 0
        was_stopped = False
        for event in random.choices(LIFE + OTHERS, k=60):
            before = on_disk if isinstance(event, events.Restarted) else attempt
            attempt = step(before, event)
            if attempt is not before and event.durability is not Durability.MEMORY:
                on_disk = replace(attempt, phase=stored_phase(attempt))
            if Action.LAUNCH in actions(attempt) and Action.LAUNCH not in actions(before):
                launches += 1
                assert launches == 1 and not was_stopped, seed
            was_stopped |= isinstance(event, events.Stop)
