"""Calls for batches, which are many jobs under one id. The calls about a job also take a batch's id."""

from collections.abc import Mapping
from typing import Annotated

from msgspec import Meta

from lidc_agent.protocol.calls import LARGE_BYTES, Call, Nonce
from lidc_agent.protocol.codec import Count, Digest, Model, Text
from lidc_agent.protocol.jobs import Status
from lidc_agent.protocol.request import JobId, Labels, SampleName

MAX_SAMPLES = 10_000
# In place of a state: the sample's batch was cancelled, and its job goes on for a later batch that shares it.
LEFT = "Left"
_WORDS: dict[str | None, str] = {
    "Completed": "completed",
    "Failed": "failed",
    "Cancelled": "cancelled",
    "Running": "running",
    "Pending": "waiting",
    LEFT: "left to a later batch",
    None: "not submitted",
}


def tally(counts: Mapping[str | None, int]) -> str:
    """Puts the number of samples in each state into words. The state None is for samples that have no job."""
    return ", ".join(f"{counts[state]:,} {word}" for state, word in _WORDS.items() if counts.get(state))


class Series(Model, frozen=True):
    """The batches that one command has made. The key is the client's digest of the app, parameters and sheet's path."""

    key: Digest


class LatestBatch(Model, frozen=True):
    """The batch of a series that was run last. Its fields are empty if there is none."""

    batch: JobId | None = None
    edition: Text = ""


class Row(Model, frozen=True, array_like=True):
    sample: SampleName
    # The client's digest of the sample's request. The first half covers what decides the result.
    mark: Digest

    @property
    def result_mark(self) -> bytes:
        return self.mark[:16]


class BatchPlan(Model, frozen=True):
    """Asks for a batch with these rows. The same rows in the same series give the same batch, so a rerun resumes it."""

    key: Digest
    # A new batch's id follows from it, so a repeated call makes no second one.
    nonce: Nonce
    app: Text
    edition: Text
    rows: Annotated[tuple[Row, ...], Meta(min_length=1, max_length=MAX_SAMPLES)]
    # Make a new batch, which reuses no earlier job.
    afresh: bool = False
    name: Text = ""
    labels: Labels = {}


class PlannedBatch(Model, frozen=True):
    # None while the home is still asking clusters whether earlier results hold. The caller asks again.
    id: JobId | None = None
    # The program behind the app has changed since the command's last run.
    upgraded: bool = False


class Reuse(Model, frozen=True):
    """Asks the home to give the batch's rows, from `start` on, the matching jobs of other batches in its series."""

    batch: JobId
    # The nonce of the plan that made the batch.
    nonce: Nonce
    start: Count = 0


class Reused(Model, frozen=True):
    # Where to go on, if there are more rows.
    next: Count | None = None
    # Set after the last row. For each other batch of the series: its unfinished jobs that this batch does not need.
    unneeded: dict[JobId, Count] = {}


class Since(Model, frozen=True):
    batch: JobId
    turn: Count = 0
    # Hold the answer a moment for a change.
    wait: bool = False


class SampleStatus(Model, frozen=True):
    sample: SampleName
    # Its row in the sheet, from 0.
    place: Count
    # Without its outputs' names. None until it has been submitted.
    job: Status | None = None
    # It has completed, and its results have since been removed.
    removed: bool = False
    # Its program has printed something.
    logged: bool = False
    # What its owner should know about its results.
    note: Text = ""
    # If `job` is a retry: the job that the retries began with. At most one of them completes, so this names its result.
    original: JobId | None = None

    @property
    def needs_job(self) -> bool:
        return self.job is None or self.job.state in ("Failed", "Cancelled") or self.removed


class SampleStatuses(Model, frozen=True):
    """The samples that have changed since the caller's `turn`, which is the home's sequence number."""

    members: tuple[SampleStatus, ...]
    turn: Count
    more: bool = False


LATEST_BATCH = Call("latest-batch", "own user", Series, LatestBatch)
REUSE = Call("reuse", "own user", Reuse, Reused)
PLAN = Call("plan", "own user", BatchPlan, PlannedBatch, 4 * 2**20)
SAMPLE_STATUSES = Call("members", "user", Since, SampleStatuses, reply_bytes=LARGE_BYTES)
