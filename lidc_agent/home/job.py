"""A job's record at its home. It is stored as it is here, and only `lifecycle` changes it."""

from typing import Literal

from msgspec.structs import replace

from lidc_agent.apps.references import output_of
from lidc_agent.lake.access.permits import Right, inherited_require, name_in, right_of, rules_of
from lidc_agent.matching.rules import all_of
from lidc_agent.protocol.calls import Proof
from lidc_agent.protocol.codec import Model
from lidc_agent.protocol.data import JOBS, UPLOADS, Manifest
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import FINAL, LogFile, Note, State, Stream
from lidc_agent.protocol.placement import AttemptId
from lidc_agent.protocol.request import DEFAULT_LEASE_S, DEFAULT_RETRIES, Request, SampleRef
from lidc_agent.protocol.resources import Resources
from lidc_agent.protocol.sets import Part
from lidc_agent.protocol.terms import Rule
from lidc_agent.units import format_duration, format_size


class Size(Model, frozen=True):
    resources: Resources
    runtime_s: int | None
    nodes: int = 1

    @property
    def total(self) -> Resources:
        return self.resources * self.nodes

    def __str__(self) -> str:
        return self.resources.on(self.nodes) + (
            f", {format_duration(self.runtime_s)}" if self.runtime_s else ""
        )


class Estimate(Model, frozen=True):
    wait_s: float = 0.0
    lacking_bytes: int = 0
    transfer_s: float = 0.0
    # None for an app that this home has not yet seen run.
    run_s: float | None = None
    runs: int = 0

    @property
    def total_s(self) -> float:
        return self.wait_s + self.transfer_s + (self.run_s or 0)

    def __str__(self) -> str:
        parts = [f"{format_duration(self.wait_s)} to wait"] if self.wait_s else []
        if self.transfer_s:
            lacking = format_size(self.lacking_bytes) if self.lacking_bytes else "its inputs"
            parts.append(f"{format_duration(self.transfer_s)} to fetch {lacking}")
        if self.run_s is None:
            return ", ".join([*parts, "no earlier run to judge its time by"])
        runs = "1 earlier run" if self.runs == 1 else f"{self.runs} earlier runs"
        return ", ".join([*parts, f"{format_duration(self.run_s)} to run, by {runs}"])


class Awaited(Model, frozen=True):
    """An input that another job has yet to make, or a dataset whose origin has yet to answer."""

    param: str
    index: int
    text: str
    # For a dataset: whether it is the app that names it, and why it cannot be had now.
    by_app: bool = False
    cause: str = ""

    @property
    def job(self) -> str:
        """Empty for a dataset."""
        return (output_of(self.text) or ("",))[0]

    @property
    def sample(self) -> str:
        """If `job` is a batch, the one sample that is awaited. Empty for all of them."""
        return (output_of(self.text) or ("", ""))[1].partition("/")[0]


class Attempt(Model, frozen=True):
    id: AttemptId
    runner: Principal
    reservation: bytes
    size: Size
    phase: Literal["granted", "accepted", "queued", "started", "ended"] = "granted"
    estimate: Estimate = Estimate()
    # When it was granted, and then when it started.
    since: float = 0.0
    # Which database the runner had when it reserved. See `Reservation.instance`.
    instance: int = 0
    # Its runner says that its node is out of touch.
    silent: bool = False
    # Which attempt it is as users count them, from 1. It is 0 if that is not known.
    ordinal: int = 0
    # Set if the attempt was found at its runner after a recovery: the inputs in its grant. An earlier step may have
    # run again since, so these can differ from the job's.
    inputs: dict[str, tuple[bytes, ...]] | None = None


class AttemptLog(Model, frozen=True):
    """What is kept of all that an ended attempt printed. The files are at `JobRecord.log_path`."""

    number: int
    ordinal: int = 0
    has_log: bool = True
    # The file that holds each stream that is not empty. None if the streams could not be told apart.
    streams: dict[Stream, LogFile] | None = None
    # Why the streams lack some of what the program wrote.
    cut: str = ""

    @property
    def files(self) -> list[LogFile]:
        merged: list[LogFile] = ["log"] if self.has_log else []
        return list(dict.fromkeys([*merged, *(self.streams or {}).values()]))

    def holder_of(self, name: LogFile) -> LogFile | None:
        """None if there is nothing to read."""
        if name != "log" and self.streams is not None:
            return self.streams.get(name)
        return "log" if self.has_log and name != "stdout" else None


class RunTimes(Model, frozen=True):
    """When an ended attempt's program ran, by what its runner said."""

    number: int
    started_at: float
    ended_at: float


class Bar(Model, frozen=True):
    """A cluster whose admin has ended the job, with what she said."""

    cluster: Principal
    reason: str


class JobRecord(Model, frozen=True):
    id: str
    owner: Principal
    request: Request
    proof: Proof
    # Alternative sizes. Any one will do, and the first is the most wanted.
    sizes: tuple[Size, ...]
    # A permit for each input, by parameter. The permit of an awaited input is empty.
    inputs: dict[str, tuple[bytes, ...]]
    submitted_at: float
    state: State = "Pending"
    reason: str = ""
    attempt: Attempt | None = None
    # Every grant is counted here. A grant that was declined or withdrawn does not count as an attempt.
    grants: int = 0
    attempts: int = 0
    exit_code: int | None = None
    # Paths in the lake.
    result: str | None = None
    outputs: tuple[str, ...] = ()
    log: str | None = None
    to_stop: tuple[Attempt, ...] = ()
    history: tuple[Note, ...] = ()
    awaits: tuple[Awaited, ...] = ()
    sample: SampleRef | None = None
    # The cluster that made the cached result with which it was answered.
    made_by: Principal | None = None
    # Earlier attempts whose leases expired. They may still be running, and may yet bring the first result.
    spares: tuple[Attempt, ...] = ()
    # The latest clusters that failed it.
    failed_at: tuple[Principal, ...] = ()
    # The record came from a copy or a backup, so there may have been attempts that it does not list.
    recovered: bool = False
    # It was recovered, and the runners are still being asked whether they have it.
    missing: bool = False
    # Attempt numbers start here. A recovery raises it, so that no number of a forgotten attempt is used again.
    base: int = 0
    # Of a gang that has been granted: its parts, which are jobs of their own.
    parts: tuple[str, ...] = ()
    part: Part | None = None
    # It failed because of its program, and not because of a cluster.
    by_program: bool = False
    # Later batches that had the same row, and so share this job.
    later_batches: tuple[str, ...] = ()
    # The definition of the app that made its results.
    app_version: str = ""
    app_digest: bytes = b""
    # For a cached app: the digest of the program and site settings that it ran with.
    installation: bytes = b""
    # What its owner should know about its results, such as the links that were left out.
    note: str = ""
    # A short log is kept here until someone opens `log` as a dataset, which saves every job several writes.
    log_text: bytes = b""
    # Of each attempt that printed something. A record of release 0.1.0 has only `log`.
    attempt_logs: tuple[AttemptLog, ...] = ()
    # Like `log_text`, for short streams and the short logs of other attempts, by their paths in the lake.
    other_log_texts: dict[str, bytes] = {}
    # What its last attempt used, once that has ended.
    peak_memory_bytes: int | None = None
    cpu_seconds: float | None = None
    # The path in the lake of what it left when it failed or was cancelled, and what that lacks.
    partial: str | None = None
    partial_note: str = ""

    def log_path(self, number: int, name: LogFile) -> str:
        return f"{JOBS}/{self.id}/{number}.{name}"

    @property
    def short_logs(self) -> dict[str, bytes]:
        """The logs and streams that are kept here and not in the lake, by their paths."""
        return self.other_log_texts | ({self.log: self.log_text} if self.log and self.log_text else {})

    @property
    def latest_log(self) -> AttemptLog | None:
        """Of the attempt that gave the result, or else of the last one that printed something."""
        if self.log is None:
            number = self.attempt.id.number if self.attempt else 0
            return next((log for log in self.attempt_logs if log.number == number), None)
        number = int(self.log.rpartition("/")[2].removesuffix(".log"))
        return next(
            (log for log in self.attempt_logs if log.number == number), AttemptLog(number, self.attempts)
        )

    bars: tuple[Bar, ...] = ()
    ran: RunTimes | None = None
    # The job that it replaces, the first job of that chain of retries, and the job that has replaced it.
    retry_of: str | None = None
    original: str | None = None
    retried_as: str | None = None
    # How often `sizes` has been given more memory. Those attempts use no retry.
    enlargements: int = 0
    # It failed because its program was killed for using too much memory.
    out_of_memory: bool = False

    @property
    def retries(self) -> int:
        if self.part or self.request.framework:
            return 0
        return self.enlargements + (DEFAULT_RETRIES if self.request.retries is None else self.request.retries)

    @property
    def size(self) -> Size:
        return self.attempt.size if self.attempt else self.sizes[0]

    def more_memory_mib(self, size: Size) -> int | None:
        """What to try after an out-of-memory kill in that size. None if its owner allows no more."""
        more_mib = min(2 * size.resources.memory_mib, self.request.max_memory_mib or 0)
        may_start_again = not (self.part or self.request.framework or self.request.retries == 0)
        return more_mib if may_start_again and more_mib > size.resources.memory_mib else None

    @property
    def started_at(self) -> float | None:
        """Of its latest attempt. Until the runner has reported the end, it is when we heard of the start."""
        if ran := self._last_run:
            return ran.started_at
        for note in reversed(self.history) if self.attempt or self.parts else ():
            if note.text.startswith(("started on ", "all its parts have started")):
                return note.at
            if note.text.startswith("granted to "):
                break
        return None

    @property
    def ended_at(self) -> float | None:
        if not (self.final and self.history):
            return None
        return self._last_run.ended_at if self._last_run else self.history[-1].at

    @property
    def _last_run(self) -> RunTimes | None:
        return self.ran if self.ran and self.attempt and self.ran.number == self.attempt.id.number else None

    @property
    def input_names(self) -> dict[str, tuple[str, ...]]:
        awaited = {(one.param, one.index): one.text for one in self.awaits}
        return {
            param: tuple(
                name_in(wire)[:4096] if wire else awaited.get((param, index), "")
                for index, wire in enumerate(wires)
            )
            for param, wires in self.inputs.items()
        }

    @property
    def lease_s(self) -> int:
        return self.request.lease_s or DEFAULT_LEASE_S

    @property
    def unended(self) -> tuple[Attempt, ...]:
        """The attempts that may still report: the current one and the spares."""
        current = self.attempt and self.attempt.phase != "ended"
        return (self.attempt, *self.spares) if self.attempt and current else self.spares

    def attempt_at(self, attempt_id: AttemptId, runner: Principal) -> Attempt | None:
        return next((a for a in self.unended if (a.id, a.runner) == (attempt_id, runner)), None)

    @property
    def cluster(self) -> Principal | None:
        return self.attempt.runner if self.attempt else self.made_by

    @property
    def batch(self) -> str | None:
        return self.sample.batch if self.sample else None

    @property
    def awaited_jobs(self) -> list[str]:
        return list(dict.fromkeys(awaited.job for awaited in self.awaits if awaited.job))

    @property
    def batches(self) -> tuple[str, ...]:
        return (self.sample.batch, *self.later_batches) if self.sample else ()

    @property
    def rights_by_param(self) -> dict[str, list[Right]]:
        return {param: [right_of(wire) for wire in wires if wire] for param, wires in self.inputs.items()}

    @property
    def rights(self) -> list[Right]:
        return [right_of(wire) for wires in self.inputs.values() for wire in wires if wire]

    def as_read_by(self, attempt: Attempt) -> "JobRecord":
        """The job with the inputs that this attempt was given."""
        return replace(self, inputs=attempt.inputs) if attempt.inputs else self

    @property
    def uploads(self) -> list[Right]:
        """The inputs that came from the user's disk, which nobody else has."""
        return [r for r in self.rights if r.manifest.path.startswith(f"{UPLOADS}/") and not r.permit.rules]

    @property
    def manifests(self) -> dict[str, list[Manifest]]:
        return {param: [right.manifest for right in rights] for param, rights in self.rights_by_param.items()}

    @property
    def rules(self) -> tuple[Rule, ...]:
        """What its inputs require of a cluster."""
        inherited = self.inherited_require
        return (*rules_of(self.rights), inherited) if inherited else rules_of(self.rights)

    @property
    def inherited_require(self) -> Rule | None:
        return None if self.request.require else inherited_require(self.rights)

    @property
    def inherited(self) -> str:
        """The constraint that its results take over from its inputs. A rule with a message is an app's, not theirs."""
        return all_of(rule.expr for rule in rules_of(self.rights) if not rule.message)

    @property
    def final(self) -> bool:
        return self.state in FINAL

    @property
    def waiting(self) -> bool:
        return self.attempt is None and not (self.final or self.parts)

    @property
    def may_be_running(self) -> bool:
        return self.attempt is not None and self.attempt.phase != "ended"

    @property
    def returns(self) -> int:
        """How often a grant of it was declined or withdrawn."""
        return self.grants - self.attempts

    @property
    def queued(self) -> bool:
        return self.attempt is not None and self.attempt.phase == "queued" and not self.final

    @property
    def settled(self) -> bool:
        """Nothing is left to do for it."""
        return self.final and not self.to_stop
