"""Switches off each sync and each guard that a promise rests on, and shows a seed in which the soak notices.

Two guards are not here, since no promise rests on them alone. A runner syncs an attempt's ending so that it tells the
same one after a power cut, but the home keeps only the first that it hears. A runner refuses a grant from before its
home's restore, but a restored home counts such a grant as one that may have started.

Other syncs are shown by power cuts of their own: the folder's in `Storage.write` and `deny`'s in
tests/soak/test_disk.py, that of a batch's change numbers in tests/home/test_batch_followers.py, and those of TES in
tests/tes/test_stores.py. The real backends, the work folder, conda's builds and the admin's commands each have a
test_power_cuts.py.
"""

import asyncio
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest

from lidc_agent.folder.pairing import Pairing
from lidc_agent.home import collect, events, lifecycle, submit
from lidc_agent.home.collect import Collector
from lidc_agent.home.failover.epochs import Epochs
from lidc_agent.home.failover.replication import Replication
from lidc_agent.home.job import JobRecord
from lidc_agent.home.lookup import Lookup
from lidc_agent.home.reports import ReportHandler
from lidc_agent.home.status import Statuses
from lidc_agent.home.store.jobs import JobStore
from lidc_agent.host.clock import monotonic
from lidc_agent.host.storage import Storage
from lidc_agent.matching.policy import PolicySet
from lidc_agent.overlay.admission import Admission
from lidc_agent.protocol.request import job_id
from lidc_agent.protocol.terms import Gate
from lidc_agent.rpc import pipeline, transfers
from lidc_agent.runner import admission, grant_check, workspace
from lidc_agent.runner.capacity.allocator import Allocator
from lidc_agent.runner.capacity.ledger import Ledger
from lidc_agent.runner.capacity.terms import OfferedTerms
from lidc_agent.runner.events import Durability, Staged
from lidc_agent.runner.service import Runner
from lidc_agent.runner.store import AttemptStore, PauseStore
from simulator.disk import SimStorage
from tests.soak import checkers
from tests.soak.overlay import LARGE, SHAPES, SMALL, Shape
from tests.soak.trial import run_trial

pytestmark = pytest.mark.long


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
    _never_synced(patch, lambda path: "incoming" in path.parent.parts)


def homes_send_anywhere(patch):
    merged = PolicySet._merged
    patch.setattr(PolicySet, "_merged", lambda *given: replace(merged(*given), send=(Gate(),)))


def runners_take_any_grant(patch):
    """A runner checks only a grant's app and size. Homes cannot see its private rules, so nobody applies those."""
    judge = OfferedTerms.judge
    patch.setattr(OfferedTerms, "judge", lambda self, job, whole: judge(self, job, whole=False))


def late_results_are_kept(patch):
    """Outputs that come home after the job has ended get a name in the lake too."""
    commit, wanted = Collector._commit, collect._wanted

    def careless(self, attempt, ending, ended, files, *rest):
        if (job := self._jobs[attempt.id.job]).final and ended.result:
            with self._jobs.transaction():
                self._lake.catalog.record(ended.result, job.owner, files[ended.result], job.inherited)
        commit(self, attempt, ending, ended, files, *rest)

    patch.setattr(Collector, "_commit", careless)
    patch.setattr(collect, "_wanted", lambda job, ending: wanted(SimpleNamespace(final=False), ending))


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


def unsynced_lake_folder(patch):
    _never_synced(patch, lambda path: path.name == "blobs")


def files_are_written_in_place(patch):
    patch.setattr(Storage, "write", lambda self, path, content, mode=0: path.write_bytes(content))


def unsynced_file_content(patch):
    """`Storage.write` renames its temporary file, and syncs only the folder."""
    _never_synced(patch, lambda path: path.name.startswith(".") and path.is_file())


def unsynced_removal_of_strays(patch):
    async def remove(self, strays):
        await asyncio.gather(*map(self._results.remove_stray, strays))
        self._database.set_counter("strays", 0)

    patch.setattr(Runner, "_remove_strays", remove)


def settled_workspaces_stay(patch):
    patch.setattr(AttemptStore, "has_settled", lambda self, workspace: False)


def pause_is_not_stored(patch):
    patch.setattr(PauseStore, "write", lambda self, pause: None)


def bars_are_forgotten(patch):
    patch.setattr(lifecycle, "_barred", lambda job, bars: job)
    patch.setattr(AttemptStore, "bar_on", lambda self, job, home: None)


def standby_is_not_awaited(patch):
    async def confirm(self, job, status):
        return status

    patch.setattr(Replication, "confirm", confirm)


def repeated_grants_are_new(patch):
    patch.setattr(AttemptStore, "stored", lambda self, home, key: None)


def failed_syncs_are_taken_for_failed_writes(patch):
    patch.setattr(admission, "WriteInDoubt", ())


def tells_the_end_before_it_syncs(patch):
    """Only the commit that gives a job its final state is left unsynced."""
    commit = Collector._commit

    def unsynced(self, *rest):
        with self._jobs.transaction(synced=False):
            commit(self, *rest)

    patch.setattr(Collector, "_commit", unsynced)
    patch.setattr(ReportHandler, "_must_sync", lambda self, report, runner: False)


def repeated_requests_are_new(patch):
    """A job's id no longer follows from its request alone. Runners check that too."""
    ids, numbers = {}, count()

    def fresh(home, user_key, request_id):
        ids[new := job_id(home, user_key, request_id + b"%d" % next(numbers))] = None
        return new

    class AnyId:
        def __eq__(self, other):
            return other in ids

    patch.setattr(submit, "job_id", fresh)
    patch.setattr(grant_check, "job_id", lambda *_: AnyId())


def restore_forgets_requests(patch):
    patch.setattr(Epochs, "check_made_since_restore", lambda *_: None)


def homes_are_called_back_for_ever(patch):
    call_back = Allocator._call_back

    async def again_and_again(self, offer):
        while monotonic() < 15:
            await asyncio.sleep(0.001)
            await self.is_wanted(offer.first_turn.home, offer.first_turn.room)
        await call_back(self, offer)

    patch.setattr(Allocator, "_call_back", again_and_again)


def _never_synced(patch, is_meant):
    sync = SimStorage.sync
    patch.setattr(SimStorage, "sync", lambda self, path: is_meant(Path(path)) or sync(self, path))


def unsynced_backup(patch):
    _never_synced(patch, lambda path: path.name == "backup.tar")


def unsynced_restore(patch):
    _never_synced(patch, lambda path: not {"restored", "restoring"}.isdisjoint(path.parts))


@dataclass(frozen=True)
class Noticed:
    by: object
    # None for all kinds.
    faults: list | None
    # A seed that shows it. A change to the agent may move that, so the test goes on to later ones.
    seed: int = 0
    shape: Shape = SMALL


BUSY = replace(SMALL, submissions=(6, 8), faults=(6, 6), storm_s=4)
WITH_STANDBY = replace(LARGE, submissions=(6, 6), faults=(1, 1), storm_s=2, users_wait=False)
ONE_FAULT = replace(SMALL, faults=(1, 1), storm_s=4, users_wait=True)
BREAKAGES = {
    unsynced_database: Noticed(checkers.one_outcome, ["power"]),
    sends_before_it_syncs: Noticed(checkers.one_outcome, ["power"]),
    launches_before_it_syncs: Noticed(checkers.no_second_start, ["power"], 5),
    unsynced_lake: Noticed(checkers.one_outcome, ["power"], 1),
    unsynced_lake_folder: Noticed(checkers.one_outcome, ["power"], 1),
    files_are_written_in_place: Noticed(checkers.restarts, ["power"]),
    unsynced_file_content: Noticed(checkers.restarts, ["power"]),
    unsynced_removal_of_strays: Noticed(
        checkers.calm, ["restore", *["power"] * 4], 56, replace(BUSY, faults=(1, 1))
    ),
    homes_send_anywhere: Noticed(checkers.both_sides_agree, [], 15),
    runners_take_any_grant: Noticed(checkers.both_sides_agree, [], 5),
    late_results_are_kept: Noticed(checkers.one_result, ["cut"], 8, BUSY),
    nothing_is_sealed: Noticed(checkers.privacy, []),
    anyone_may_ask: Noticed(checkers.privacy, []),
    never_retries: Noticed(checkers.one_outcome, ["node"], 1),
    nothing_is_cleared_away: Noticed(checkers.calm, []),
    no_reasons: Noticed(checkers.reasons, []),
    no_quotas: Noticed(checkers.quotas, [], 7),
    room_is_never_taken: Noticed(checkers.capacity, []),
    only_the_founder_admits: Noticed(
        checkers.no_controller, [], 4, shape=replace(WITH_STANDBY, submissions=(1, 1), has_newcomer=True)
    ),
    launch_unrecorded: Noticed(checkers.no_second_start, ["kill"], 1),
    settled_workspaces_stay: Noticed(checkers.calm, None, 13, SHAPES[7]),
    pause_is_not_stored: Noticed(checkers.admins_are_obeyed, ["kill"], 16, replace(BUSY, pause_odds=1)),
    bars_are_forgotten: Noticed(checkers.admins_are_obeyed, [], 8, BUSY),
    standby_is_not_awaited: Noticed(checkers.one_outcome, ["retire"], shape=WITH_STANDBY),
    repeated_grants_are_new: Noticed(checkers.no_second_start, ["power"], 18),
    failed_syncs_are_taken_for_failed_writes: Noticed(
        checkers.no_second_start, ["failed_sync"], 343, SHAPES[5]
    ),
    regrant_on_silence: Noticed(checkers.no_second_start, ["cut"], 0, SHAPES[1]),
    tells_the_end_before_it_syncs: Noticed(
        checkers.one_outcome, ["power_after_news"], 3, replace(SMALL, users_wait=True)
    ),
    repeated_requests_are_new: Noticed(checkers.no_second_start, ["replay"]),
    restore_forgets_requests: Noticed(checkers.no_second_start, ["restore"], 0, replace(BUSY, faults=(1, 1))),
    homes_are_called_back_for_ever: Noticed(checkers.no_endless_exchange, [], 0, BUSY),
    unsynced_backup: Noticed(checkers.restarts, ["restore"], 0, ONE_FAULT),
    unsynced_restore: Noticed(checkers.one_outcome, ["restore"], 39, ONE_FAULT),
}


# A change of the code moves the seeds. The rarest of these faults then takes some hundreds to find again.
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("breakage", BREAKAGES, ids=lambda function: function.__name__)
def test_the_soak_fails_without_it(breakage, templates, tmp_path, monkeypatch, caplog):
    noticed = BREAKAGES[breakage]

    def findings(seed):
        return list(noticed.by(run_trial(seed, templates, tmp_path / "world", noticed.faults, noticed.shape)))

    with monkeypatch.context() as patch:
        breakage(patch)
        seed = next(filter(findings, range(noticed.seed, noticed.seed + 800)), None)
    caplog.clear()
    assert seed is not None
    assert findings(seed) == []
