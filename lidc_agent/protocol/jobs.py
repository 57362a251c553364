"""Calls from a user to an agent, about jobs."""

import shlex
from typing import Annotated, Literal

from msgspec import Meta

from lidc_agent.protocol.calls import LARGE_BYTES, MEDIUM_BYTES, Call, Nothing, SealedRequest
from lidc_agent.protocol.codec import Count, Model, OpenEnum, Scalar, Text, replace_unknown
from lidc_agent.protocol.gossip import Position
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.offer import AppName, AppVersion, Offer
from lidc_agent.protocol.request import (
    BASH,
    COMMAND_APP,
    ID_PREFIX,
    MAX_LABELS,
    MAX_NAME_CHARS,
    MAX_REQUEST_BYTES,
    JobId,
    Labels,
    Request,
    SampleRef,
    Submission,
    Values,
)
from lidc_agent.protocol.sets import MAX_PARTS
from lidc_agent.protocol.terms import MAX_RULES, Rule

State = Literal["Pending", "Running", "Completed", "Failed", "Cancelled"]
FINAL: tuple[State, ...] = ("Completed", "Failed", "Cancelled")
RETRIABLE: tuple[State, ...] = ("Failed", "Cancelled")
STATES: tuple[State, ...] = ("Pending", "Running", *FINAL)
Stream = Literal["stdout", "stderr"]
STREAMS: tuple[Stream, ...] = ("stdout", "stderr")
# An attempt's files: the log has both streams, merged.
LogFile = Literal["log", "stdout", "stderr"]
MAX_CPU_SECONDS = 2**40
CpuSeconds = Annotated[float, Meta(ge=0, le=MAX_CPU_SECONDS)]
LOG_PAGE_BYTES = 256 * 2**10
MAX_OUTPUT_NAMES = 1000
MAX_SUBMITTED_AT_ONCE = 64
MAX_LISTED, MAX_NAMED_AT_ONCE = 1000, 250


class Status(Model, frozen=True):
    id: JobId
    app: Text
    state: OpenEnum[State]
    reason: Text
    cluster: Text | None = None
    exit_code: int | None = None
    attempts: Count = 0
    cached: bool = False
    # The folder that holds the outputs, and the names of the first MAX_OUTPUT_NAMES files in it.
    result: Text | None = None
    outputs: tuple[Text, ...] = ()
    # This status comes from the runner or the standby, because the home is out of touch.
    provisional: bool = False
    submitted_at: float = 0.0
    # When the job is expected to finish, and how that was estimated.
    expected_at: float | None = None
    estimate: Text = ""
    advice: Text = ""
    batch: JobId | None = None
    sample: Text | None = None
    # The number of samples, for a batch.
    samples: Count = 0
    # Only in the answer to a submission. While `copying` is set, the home is still replicating the job to its standby,
    # and the client repeats the request. `warning` says why replication failed.
    copying: bool = False
    warning: Text = ""
    # Of a gang: the ids of its parts, in order.
    parts: Annotated[tuple[JobId, ...], Meta(max_length=MAX_PARTS)] = ()
    name: Text | None = None
    labels: Labels = {}
    params: Values = {}
    # By file parameter: the datasets that it reads, with their versions. One that it waits for is as it was named.
    inputs: dict[Text, tuple[Text, ...]] = {}
    # The size of its latest attempt, or else its first choice. The amounts are for each node. A batch has none.
    cpu: Count | None = None
    memory_mib: Count | None = None
    disk_mib: Count | None = None
    gpu: Count | None = None
    nodes: Count | None = None
    runtime_s: Count | None = None
    max_memory_mib: Count | None = None
    # Of its latest attempt.
    started_at: float | None = None
    ended_at: float | None = None
    retry_of: JobId | None = None
    retried_as: JobId | None = None
    # What its last attempt used, once that has ended.
    peak_memory_bytes: Count | None = None
    cpu_seconds: CpuSeconds | None = None
    # The folder that holds what a job left when it failed or was cancelled, and what that lacks.
    partial: Text | None = None
    partial_note: Text = ""
    # It has been cancelled, and its runner has yet to hand over its log and its files.
    is_stopping: bool = False

    @property
    def command(self) -> str | None:
        """For a job of `lidc exec`: its command, quoted as for a shell, or the text of its --shell."""
        words = self.params.get("arg") if self.app.partition("@")[0].lower() == COMMAND_APP else None
        if not words:
            return None
        return words[-1] if words[:-1] == BASH else shlex.join(words)

    def __post_init__(self) -> None:
        # A later release may add states, but no final one. The job's `reason` still says what it is doing.
        replace_unknown(self, "state", State, "Pending")


class SealedSubmissions(Model, frozen=True):
    """Several compute Interests of the caller's, which the home takes in one commit."""

    requests: Annotated[tuple[SealedRequest, ...], Meta(max_length=MAX_SUBMITTED_AT_ONCE)]


class Submitted(Model, frozen=True):
    """The job's status, or the error and code that a lone submission would have been answered with."""

    job: Status | None = None
    error: Text = ""
    code: Text = ""


class SubmittedJobs(Model, frozen=True):
    # In the order of the requests.
    answers: tuple[Submitted, ...]


class Watch(Model, frozen=True):
    """Asks for a status. With `state` and `reason`, the answer is held a moment for them to change."""

    # An unknown state differs from the job's, so the answer is not held.
    state: OpenEnum[State] | None = None
    reason: Text = ""


class Epoch(Model, frozen=True):
    number: Count = 0


class OfJob(Model, frozen=True):
    job: JobId


class Page(Model, frozen=True):
    after: Count = 0


class ShortId(Model, frozen=True):
    """The start of the id of a job or batch. With `sample`, it means the job that the batch has for that sample."""

    prefix: Annotated[str, Meta(pattern=rf"\A({ID_PREFIX})\Z")]
    sample: Text = ""


class OfJobs(Model, frozen=True):
    jobs: Annotated[tuple[JobId, ...], Meta(max_length=MAX_NAMED_AT_ONCE)]


class CancelMany(Model, frozen=True):
    jobs: Annotated[tuple[JobId, ...], Meta(max_length=MAX_NAMED_AT_ONCE)]
    # They were chosen as this batch's, so those that a later batch shares go on.
    batch: JobId | None = None


class Statuses(Model, frozen=True):
    jobs: tuple[Status, ...]


class RetryPlan(Model, frozen=True):
    """What to submit in place of a job that has failed or was cancelled."""

    # The job that was asked about or, if that has been replaced, the last of its replacements.
    job: JobId
    # None if it cannot be retried now, and `problem` says why.
    request: Request | None = None
    sample: SampleRef | None = None
    problem: Text = ""
    # Its only problem is that a job whose outputs it reads must be retried first.
    is_blocked: bool = False


class RetryPlans(Model, frozen=True):
    # In the order of the question. If the requests are large, only the first few are here.
    plans: tuple[RetryPlan, ...]


class JobFilter(Model, frozen=True):
    """A job must pass every part that is given."""

    states: Annotated[tuple[State, ...], Meta(max_length=len(STATES))] = ()
    # APP or APP@VERSION, in any case.
    app: Text = ""
    # A glob.
    name: Annotated[str, Meta(max_length=MAX_NAME_CHARS)] = ""
    # Each is KEY=VALUE, or KEY for any value.
    labels: Annotated[tuple[Text, ...], Meta(max_length=MAX_LABELS)] = ()
    # The jobs that this batch's samples have now.
    batch: JobId | None = None
    since: float | None = None
    # Some part of its id, its name or its sample's name, in any case.
    search: Annotated[str, Meta(max_length=MAX_NAME_CHARS)] = ""


EVERY_JOB = JobFilter()


class Latest(Model, frozen=True):
    """Asks for a page of one's jobs, the newest first. A page of large jobs is shorter than `limit`."""

    limit: Annotated[int, Meta(ge=1, le=MAX_LISTED)] = 50
    wanted: JobFilter = EVERY_JOB
    before: Count | None = None
    with_outputs: bool = False
    with_counts: bool = False
    with_inputs: bool = True


class LatestJobs(Model, frozen=True):
    jobs: tuple[Status, ...]
    # Of all the user's jobs. A reader looks up the states that it knows.
    counts: dict[OpenEnum[State], Count]
    next: Count | None = None
    # Also only `with_counts`: how many jobs pass the filter, and how many of those come before this page.
    matching: Count = 0
    newer: Count = 0


class LogPosition(Model, frozen=True):
    job: JobId
    attempt: Count = 0
    offset: Count = 0
    # If the home already has the whole log, return only this many bytes from its end.
    last_bytes: Count | None = None
    file: LogFile = "log"
    # Read only this attempt, counted from 1 as users do. With 0, read the latest.
    ordinal: Count = 0


class LogPage(Model, frozen=True):
    """Begins at the offset asked for, or at 0 if `attempt` is not the one asked for."""

    attempt: Count
    content: bytes = b""
    final: bool = False
    # The attempt as users count them. `attempt` also counts the grants that were declined.
    ordinal: Count = 0
    # Why the streams are not exactly what the program wrote, as far as is known yet.
    problem: Text = ""


def stream_problem(is_merged: bool, cut: str) -> str:
    if is_merged:
        return "stdout and stderr were not kept apart, so all that the program printed counts as stderr"
    return f"part of what the program printed may be missing, because {cut}" if cut else ""


class Note(Model, frozen=True):
    at: float
    text: Text


class Verdict(Model, frozen=True):
    """Whether one cluster would take a job and, if not, why. `lidc why` prints these."""

    cluster: Text
    text: Text
    # Who says no: the "job", its "data", our "send" terms, its "accept" terms, or the "cluster" itself.
    # Empty for a match.
    side: Text = ""
    rule: Text = ""
    clause: Text = ""
    when: Text = ""
    values: dict[Text, Text] = {}
    message: Text = ""
    change: Text = ""
    # For a job with several sizes.
    size: Text = ""
    estimate: Text = ""
    # The kind of objection, if the home could tell from the cluster's terms. matching/match.py lists them.
    cause: Text = ""


class Verdicts(Model, frozen=True):
    clusters: tuple[Verdict, ...]


class DryRun(Model, frozen=True):
    # Its file parameters have only the files' base names, since nothing has been uploaded.
    request: Request
    # The constraints of the datasets that it would read, and the --require that it would inherit.
    rules: Annotated[tuple[Rule, ...], Meta(max_length=MAX_RULES + 1)] = ()
    # For the verb `takers`: ignore the request's app, and match any app that a cluster offers.
    any_app: bool = False


class Seen(Model, frozen=True):
    """A cluster that would take the job, with the attributes that it shows to our org."""

    cluster: Principal
    attributes: dict[Text, Scalar | tuple[Scalar, ...]]
    position: Position | None = None


class MatchingClusters(Model, frozen=True):
    clusters: tuple[Seen, ...]
    # How many clusters have not sent their terms yet.
    awaited: Count = 0
    # The home's own rates by its tag, since it may not be one of the clusters and most transfers involve it.
    other_rates: dict[Text, dict[Text, float]] = {}


class Declared(Model, frozen=True):
    """The attributes that clusters show our org, each with the kinds of value that it has."""

    kinds: dict[Text, tuple[Text, ...]]


class Explanation(Model, frozen=True):
    job: Status
    history: tuple[Note, ...]
    # For a waiting job: what stands in its way at each cluster that has its app.
    clusters: tuple[Verdict, ...] = ()


class Input(Model, frozen=True):
    name: Text
    size_bytes: Count
    checksum: Text


class Provenance(Model, frozen=True):
    """The request, inputs and app definition that produced a job's results."""

    request: Request
    inputs: dict[Text, tuple[Input, ...]] = {}
    # Of the definition of the app that ran. Empty until the job has completed.
    app_version: AppVersion = ""
    app_digest: bytes = b""
    installation: bytes = b""
    # For a sample: the key of the command that made its batch.
    series: bytes = b""


class Passed(Model, frozen=True):
    """The --require that the outputs of a job or batch pass on to a job with none of its own."""

    rule: Rule | None = None


class AppQuery(Model, frozen=True):
    app: AppName
    version: AppVersion = ""


class Offers(Model, frozen=True):
    offers: tuple[Offer, ...]


SUBMIT = Call("compute", "own user", Submission, Status, MAX_REQUEST_BYTES, MEDIUM_BYTES, replay="own")
SUBMIT_MANY = Call(
    "submit", "own user", SealedSubmissions, SubmittedJobs, MEDIUM_BYTES, LARGE_BYTES, replay="own"
)
EPOCH = Call("epoch", "own user", Nothing, Epoch)
WATCH = Call("status", "user", Watch, Status, reply_bytes=LARGE_BYTES)
CANCEL = Call("cancel", "user", OfJob, Status, reply_bytes=LARGE_BYTES)
LOGS = Call("logs", "user", LogPosition, LogPage, reply_bytes=MEDIUM_BYTES)
WHY = Call("why", "user", OfJob, Explanation, reply_bytes=LARGE_BYTES)
PROVENANCE = Call("provenance", "user", OfJob, Provenance, reply_bytes=LARGE_BYTES)
PASSES_ON = Call("passes-on", "user", OfJob, Passed)
DRY_RUN = Call("dry-run", "own user", DryRun, Verdicts, MAX_REQUEST_BYTES, LARGE_BYTES)
MATCHING_CLUSTERS = Call("takers", "own user", DryRun, MatchingClusters, MAX_REQUEST_BYTES, LARGE_BYTES)
DECLARED = Call("declared", "own user", Nothing, Declared, reply_bytes=LARGE_BYTES)
RESOLVE = Call("resolve", "user", ShortId, OfJob)
CANCEL_MANY = Call("cancel-many", "own user", CancelMany, Statuses, reply_bytes=LARGE_BYTES)
PLAN_RETRIES = Call("plan-retries", "own user", OfJobs, RetryPlans, reply_bytes=LARGE_BYTES)
LATEST = Call("latest", "own user", Latest, LatestJobs, MEDIUM_BYTES, LARGE_BYTES)
OFFERS = Call("offers", "own user", AppQuery, Offers, reply_bytes=LARGE_BYTES)
