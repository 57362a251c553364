"""A few of the soak's seeds, and proof that each checker notices what it is there for."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from lidc_agent.folder.pairing import Pairing
from lidc_agent.home import events, lifecycle
from lidc_agent.home.job import JobRecord
from lidc_agent.home.lookup import Lookup
from lidc_agent.home.status import Statuses
from lidc_agent.home.store.jobs import JobStore
from lidc_agent.host.storage import Storage
from lidc_agent.overlay.admission import Admission
from lidc_agent.rpc import pipeline, transfers
from lidc_agent.runner import workspace
from lidc_agent.runner.capacity.ledger import Ledger
from lidc_agent.runner.events import Durability, Staged
from lidc_agent.runner.store import AttemptStore
from simulator.disk import SimStorage
from tests.soak import checkers, trial
from tests.soak.overlay import SHAPES, make_templates
from tests.soak.trial import run_trial


@pytest.fixture(scope="module")
def templates(tmp_path_factory):
    return make_templates(tmp_path_factory.mktemp("soak") / "templates")


@pytest.mark.parametrize("seed", range(20))
def test_the_promises_hold(seed, templates, tmp_path):
    assert checkers.violations(run_trial(seed, templates, tmp_path / "world")) == []


def test_a_seed_replays_to_the_last_digit_in_another_process():
    def replay(hashing):
        command = [
            sys.executable,
            "-m",
            "tests.soak",
            "--first",
            "20",
            "--seeds",
            "4",
            "--processes",
            "1",
            "-v",
        ]
        env = os.environ | {"PYTHONHASHSEED": hashing}
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
        return [line for line in done.stdout.splitlines() if line.startswith(("Start", "Plan"))]

    assert replay("1") == replay("2") != []


def regrant_on_silence(patch):
    """The home takes silence for a decline."""
    step = lifecycle._step_current

    def careless(job, attempt, event, now):
        if isinstance(event, events.LeaseExpired):
            return lifecycle._take_back(job, now, "it was silent")
        return step(job, attempt, event, now)

    patch.setattr(lifecycle, "_step_current", careless)


def launch_unrecorded(patch):
    patch.setattr(Staged, "durability", Durability.MEMORY)


def unsynced_database(patch):
    patch.setattr(Storage, "synchronous", "NORMAL")
    patch.setattr(Pairing, "_problem", lambda *_: None)  # Or the agent would refuse to start on what is left.


def sends_before_it_syncs(patch):
    """The home's answer to a submission, and its grants, leave before their commit is on disk."""
    transaction = JobStore.transaction
    patch.setattr(JobStore, "transaction", lambda self, synced=True: transaction(self, synced=False))


def launches_before_it_syncs(patch):
    transaction = AttemptStore.transaction
    patch.setattr(AttemptStore, "transaction", lambda self, synced=True: transaction(self, synced=False))


def unsynced_lake(patch):
    sync = SimStorage.sync
    patch.setattr(SimStorage, "sync", lambda self, path: "/incoming/" in str(path) or sync(self, path))


def everyone_is_allowed(patch):
    write = Path.write_text

    def opened(path, text):
        return write(
            path, text.splitlines()[0] + "\n[send]\n[accept]" if path.parent.name == "policies" else text
        )

    patch.setattr(Path, "write_text", opened)


def nothing_is_sealed(patch):
    class Transparent:
        def __init__(self, key):
            self.encrypt = self.decrypt = lambda nonce, content, name: content

    for module in (transfers, pipeline):
        patch.setattr(module, "AESGCM", Transparent)


def anyone_may_ask(patch):
    async def owned(self, job_id, user):
        return self.jobs.get(job_id)

    patch.setattr(Lookup, "owned", owned)


def never_retries(patch):
    patch.setattr(JobRecord, "retries", 0)


def nothing_is_cleared_away(patch):
    patch.setattr(workspace, "remove", lambda space: None)


def no_reasons(patch):
    patch.setattr(Statuses, "_reason", lambda self, job: "")


def no_quotas(patch):
    patch.setattr(Ledger, "over_quota", lambda *_: None)


def room_is_never_taken(patch):
    no_quotas(patch)
    patch.setattr(Ledger, "no_room", lambda *_: None)


def only_the_founder_admits(patch):
    join = Admission.join
    patch.setattr(
        Admission,
        "join",
        lambda self, *rest: (
            join(self, *rest) if self._me.principal.org.name == "a" else join(self, b"", rest[1])
        ),
    )


BREAKAGES = {
    regrant_on_silence: (checkers.no_second_start, ["cut"]),
    launch_unrecorded: (checkers.no_second_start, ["kill"]),
    unsynced_database: (checkers.one_outcome, ["power"]),
    sends_before_it_syncs: (checkers.one_outcome, ["power"]),
    launches_before_it_syncs: (checkers.no_second_start, ["power"]),
    unsynced_lake: (checkers.one_outcome, ["power"]),
    everyone_is_allowed: (checkers.both_sides_agree, []),
    nothing_is_sealed: (checkers.privacy, []),
    anyone_may_ask: (checkers.privacy, []),
    never_retries: (checkers.one_outcome, ["node"]),
    nothing_is_cleared_away: (checkers.calm, []),
    no_reasons: (checkers.reasons, []),
    no_quotas: (checkers.quotas, []),
    room_is_never_taken: (checkers.capacity, []),
    only_the_founder_admits: (checkers.no_controller, []),
}
# Where the search for a seed that shows it begins. Any other seed would only take longer.
SELDOM_SEEN_BEFORE = {regrant_on_silence: 79}


@pytest.mark.parametrize("breakage", BREAKAGES, ids=lambda function: function.__name__)
def test_a_checker_notices(breakage, templates, tmp_path, monkeypatch, caplog):
    checker, faults = BREAKAGES[breakage]
    breakage(monkeypatch)
    monkeypatch.setattr(trial, "CALM_S", 20)
    first = SELDOM_SEEN_BEFORE.get(breakage, 0)
    seeds = range(first, first + 300, len(SHAPES) if checker is checkers.no_controller else 1)
    assert any(any(checker(run_trial(seed, templates, tmp_path / "world", faults))) for seed in seeds)
    caplog.clear()
