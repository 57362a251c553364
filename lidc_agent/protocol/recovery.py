"""Calls for surviving the loss of a home: replicating its jobs to a standby, and finding them at their runners."""

from collections.abc import Iterable
from itertools import islice
from typing import Annotated

from msgspec import Meta

from lidc_agent.protocol.calls import LARGE_BYTES, MEDIUM_BYTES, Call, Proof
from lidc_agent.protocol.codec import Count, Model, Text
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import OfJob, Page
from lidc_agent.protocol.lake import Opened
from lidc_agent.protocol.placement import AttemptId, Delegated, Ending, InputId, Successions
from lidc_agent.protocol.request import JobId

ATTEMPTS_AT_ONCE, JOBS_AT_ONCE = 1000, 200

_Records = Annotated[tuple[bytes, ...], Meta(max_length=256)]
_Ids = Annotated[tuple[JobId, ...], Meta(max_length=256)]


class JobChanges(Model, frozen=True):
    """The records of the jobs that changed between two sequence numbers of their home."""

    epoch: Count
    after: Count
    through: Count
    jobs: _Records = ()
    # Identifies the home's database. A new or restored database starts its sequence numbers again.
    instance: Count = 0
    # The jobs whose records `keep_jobs` has removed.
    removed: _Ids = ()


class Replicas(Model, frozen=True):
    jobs: _Records = ()
    # Where the next page begins; 0 if there is none.
    through: Count = 0
    removed: _Ids = ()


def page_of(rows: Iterable[tuple[int, str, bytes]]) -> Replicas:
    """As many rows as one message holds. Each has a number, an id, and a record that is empty if it was removed."""
    bodies, removed, through, size = list[bytes](), list[str](), 0, 0
    for through, job_id, body in islice(rows, JOBS_AT_ONCE):  # noqa: B007
        if body:
            bodies.append(body)
        else:
            removed.append(job_id)
        if (size := size + len(body)) > MEDIUM_BYTES:
            break
    return Replicas(tuple(bodies), through, tuple(removed))


class Replicated(Model, frozen=True):
    through: Count


class UploadReplication(Model, frozen=True):
    """How far the standby has come in copying a job's uploaded files."""

    done: bool = False
    problem: Text = ""


class Seek(Model, frozen=True):
    job: JobId
    # The job's owner asked the caller about the job. This is that signed call.
    proof: Proof


class JobIdParts(Model, frozen=True):
    """The values that a job's id was made from. Only its owner, home and runners know them, so they prove the claim."""

    home: Principal | None = None
    user_key: Annotated[bytes, Meta(max_length=256)] = b""
    request_id: Annotated[bytes, Meta(max_length=32)] = b""


class AttemptQuery(Model, frozen=True):
    home: Principal
    successions: Successions
    after: AttemptId | None = None


class ListedAttempt(Model, frozen=True):
    attempt: AttemptId
    # Set if the attempt has ended. It lists no files.
    ending: Ending | None = None


class ListedAttempts(Model, frozen=True):
    attempts: Annotated[tuple[ListedAttempt, ...], Meta(max_length=ATTEMPTS_AT_ONCE)]
    next: AttemptId | None = None


# Between a home and its standby.
REPLICATE = Call("copy", "own agent", JobChanges, Replicated, LARGE_BYTES)
REPLICATE_UPLOADS = Call("copy-uploads", "own agent", OfJob, UploadReplication)
FETCH_REPLICAS = Call("reclaim", "own agent", Page, Replicas, reply_bytes=LARGE_BYTES)
DELEGATE = Call("lend", "own agent", InputId, Delegated)
# These let an owner find a job and its outputs at the runner, while the home is out of touch.
SEEK = Call("seek", "agent", Seek, JobIdParts, 2**16)
OPEN_OUTPUTS = Call("salvage", "user", OfJob, Opened, reply_bytes=LARGE_BYTES)
# A home's successor asks a runner for the attempts that the home granted it, and then for each signed grant.
LIST_ATTEMPTS = Call("census", "agent", AttemptQuery, ListedAttempts, MEDIUM_BYTES, MEDIUM_BYTES)
SHOW_GRANT = Call("show-grant", "agent", AttemptId, Proof, reply_bytes=LARGE_BYTES)
