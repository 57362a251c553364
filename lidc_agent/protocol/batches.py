"""Many jobs under one id. A batch's id has a job's form, and the calls about a job take it too."""

from collections.abc import Mapping
from typing import Annotated

from msgspec import Meta

from lidc_agent.protocol.calls import LARGE_BYTES, Call
from lidc_agent.protocol.codec import Count, Digest, Model, Text
from lidc_agent.protocol.jobs import Status
from lidc_agent.protocol.request import JobId, SampleName

MAX_SAMPLES = 10_000
_WORDS: dict[str | None, str] = {
    "Completed": "completed",
    "Failed": "failed",
    "Cancelled": "cancelled",
    "Running": "running",
    "Pending": "waiting",
    None: "not submitted",
}


def tally(counts: Mapping[str | None, int]) -> str:
    """From the number of samples in each state, with None for those that have no job."""
    return ", ".join(f"{counts[state]:,} {word}" for state, word in _WORDS.items() if counts.get(state))


class Plan(Model, frozen=True):
    """The same key is the same batch, so that a command which is run again finds what it has done."""

    key: Digest
    app: Text = ""
    edition: Text = ""
    # With none, nothing is changed.
    samples: Annotated[tuple[SampleName, ...], Meta(max_length=MAX_SAMPLES)] = ()


class Planned(Model, frozen=True):
    id: JobId
    # Empty for a batch that has not begun.
    edition: Text = ""


class Since(Model, frozen=True):
    batch: JobId
    turn: Count = 0
    # Hold the answer a moment for a change.
    wait: bool = False


class Member(Model, frozen=True):
    sample: SampleName
    # Its row in the sheet, from 0.
    place: Count
    # Without its outputs' names. None until it has been submitted.
    job: Status | None = None
    # As it was submitted; empty once its results have been removed.
    mark: bytes = b""


class Members(Model, frozen=True):
    """Those that have changed since a turn."""

    members: tuple[Member, ...]
    turn: Count
    more: bool = False


PLAN = Call("plan", "own user", Plan, Planned, 4 * 2**20)
MEMBERS = Call("members", "user", Since, Members, reply_bytes=LARGE_BYTES)
