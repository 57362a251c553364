"""What the attempt store writes, and what it leaves in memory when a write fails."""

import msgspec
import pytest

from lidc_agent.errors import Unwritable
from lidc_agent.host.audit import Audit
from lidc_agent.host.storage import Database
from lidc_agent.protocol.placement import AttemptId
from lidc_agent.runner import events
from lidc_agent.runner.lifecycle import Action, actions
from lidc_agent.runner.store import AttemptStore
from tests.runner.test_lifecycle import ACCEPTED, HOME, LIFE, STAGED, WORK

KEY, OTHER = ACCEPTED.id, AttemptId(ACCEPTED.id.job, 2)


class Clock:
    def now(self):
        return 0.0


@pytest.fixture
def database(tmp_path):
    yield (opened := Database(tmp_path / "db", "OFF"))
    opened.close()


@pytest.fixture
def reopen(database, tmp_path):
    return lambda: AttemptStore(database, Audit(database, Clock()), tmp_path)


@pytest.fixture
def store(reopen):
    store = reopen()
    with store.transaction():
        store.accept(KEY, HOME, WORK)
        store.accept(OTHER, HOME, WORK)
        assert store.live == {}
    assert [attempt.id for attempt in store.take_changes()] == [KEY, OTHER]
    return store


def test_a_restart_goes_back_to_the_last_synced_event(store, reopen):
    found = []
    for event in LIFE:
        store.apply(KEY, event)
        found.append(reopen().stored(HOME, KEY).phase)
    assert found == ["launched", "launched", "launched", "ended", "ended", "settled"]
    assert list(store.live) == list(reopen().live) == [OTHER]


def test_a_transaction_that_fails_changes_no_attempt(store, reopen):
    with pytest.raises(Unwritable), store.transaction():
        store.apply(KEY, STAGED)
        store.apply(OTHER, STAGED)
        raise Unwritable("the disk is full")
    assert store.take_changes() == []
    assert {attempt.phase for attempt in (*store.live.values(), *reopen().live.values())} == {"accepted"}


def test_a_stop_takes_effect_unwritten_and_is_written_when_it_is_repeated(store, reopen, database):
    database.execute("PRAGMA query_only = ON")
    for key, event in ((KEY, events.Stop()), (OTHER, STAGED)):
        with pytest.raises(Unwritable):
            store.apply(key, event)
    assert [actions(attempt) for attempt in store.take_changes()] == [[Action.ABORT]]
    assert not reopen().live[KEY].stopping
    database.execute("PRAGMA query_only = OFF")
    store.apply(KEY, events.Stop())
    assert reopen().live[KEY].stopping


@pytest.mark.parametrize(
    ("fields", "due"),
    [
        ({"phase": "accepted"}, [Action.STAGE]),
        ({"phase": "accepted", "stopping": True}, [Action.ABORT]),
        ({"phase": "launched", "queued": "full"}, [Action.FOLLOW]),
        (
            {"phase": "launched", "started": True, "stopping": True, "cause": "leaving"},
            [Action.CANCEL, Action.FOLLOW],
        ),
        ({"phase": "ended", "ending": {"outcome": "succeeded", "reason": ""}}, [Action.REPORT_ENDING]),
    ],
)
def test_a_row_as_the_release_wrote_it_is_taken_up(reopen, database, fields, due):
    body = msgspec.msgpack.encode({"id": KEY, "home": HOME, "work": WORK} | fields)
    database.execute(
        "INSERT INTO attempts (home, job, attempt, settled, body) VALUES (?, ?, ?, 0, ?)",
        HOME.uid,
        KEY.job,
        KEY.number,
        body,
    )
    [attempt] = reopen().take_changes()
    assert (actions(attempt), attempt.stop_cause) == (due, fields.get("cause", ""))
