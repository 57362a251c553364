"""Calls between a home and a runner: reserving room, granting an attempt, and reporting on it."""

from hashlib import sha256
from typing import Annotated, Literal

from msgspec import Meta, field

from lidc_agent.protocol.calls import LARGE_BYTES, MEDIUM_BYTES, Call, Nonce, Nothing, Proof, Ticket
from lidc_agent.protocol.codec import Count, Digest, Model, OpenEnum, Signable, Text, replace_unknown
from lidc_agent.protocol.data import Listing
from lidc_agent.protocol.gossip import Tag
from lidc_agent.protocol.identity import Label
from lidc_agent.protocol.jobs import CpuSeconds, LogFile, Stream
from lidc_agent.protocol.lake import Holders
from lidc_agent.protocol.offer import AppName, AppVersion
from lidc_agent.protocol.request import FrameworkId, JobId, NodeCount
from lidc_agent.protocol.resources import Resources
from lidc_agent.protocol.sets import Part
from lidc_agent.protocol.versions import Features

RESERVATION_S = 5.0
SHORT_LOG_BYTES, SMALL_OUTPUT_BYTES = 1024, 4096
MAX_NOTE_CHARS = 1000
# A gang that waits for its other clusters may have a reservation prolonged until it is this old.
LONGEST_HOLD_S = 600.0
DEMAND_S = 60.0
# The most slots in a reservation, and the most grants or reports in a call.
MAX_BATCH = 128
# A batch is cut at this size, unless it has only one item. It then fits in the call's packet. The callee would have
# to fetch a larger one, which costs a round trip.
BATCH_BYTES = 7200
MAX_HOPS = 2
MAX_ASKED = 64
MAX_ROOMS = 256
MAX_AMONG = 128
MAX_RENEWALS = 2000
REFER_S = 1.5
MAX_LOG_BYTES, MAX_OUTPUT_BYTES = 2**30, 2**39
MAX_PARTIAL_BYTES, MAX_PARTIAL_FILES = 100 * 2**20, 1000

Outcome = Literal["succeeded", "failed", "cancelled", "lost", "withdrawn"]
Collectable = Literal["outputs", "partial", "log", "stdout", "stderr"]
ExitCode = Annotated[int, Meta(ge=-(2**31), le=2**32)]


class Demand(Signable, frozen=True):
    """Asks for room for like jobs. The home signs it, so peers can forward it. It names no user and no input."""

    KIND = "demand"

    nonce: Nonce
    expires_at: Count
    app: AppName
    version: AppVersion
    resources: Resources
    runtime_s: Count | None = None
    # The job must be able to start now. A place in the cluster's own queue is not enough.
    at_once: bool = False
    framework: FrameworkId = ""
    needs: Features = ()
    # How many such jobs wait. The runner may reserve for fewer.
    jobs: Annotated[int, Meta(ge=1, le=2**32)] = 1
    nodes: NodeCount = 1


class Reserve(Model, frozen=True):
    demand: bytes
    hops: Count
    # The home tags of clusters not to forward to.
    asked: Annotated[tuple[Text, ...], Meta(max_length=MAX_ASKED)] = ()
    # Told only to a cluster that has a quota for each user, and never forwarded.
    user: Label | None = None


class Refer(Model, frozen=True):
    """Asks a super-peer to get a reservation from one of these clusters, which are in order of preference."""

    demand: bytes
    among: Annotated[tuple[Tag, ...], Meta(max_length=MAX_AMONG)]
    # It may pass the demand on to other zones' super-peers.
    onward: bool = False


class Slot(Model, frozen=True):
    """Room for one job, from a reservation."""

    nonce: Nonce
    instance: Count = 0


class Slots(Model, frozen=True):
    slots: Annotated[tuple[Slot, ...], Meta(max_length=MAX_BATCH)]


def slot_nonce(reservation_nonce: bytes, index: int) -> bytes:
    return sha256(reservation_nonce + index.to_bytes(2)).digest()[:16]


class Reservation(Signable, frozen=True):
    """Signed by the runner. It holds room for `count` jobs for RESERVATION_S, and starts nothing."""

    KIND = "reservation"

    # The runner chooses it, so that a demand which is replayed after a restart cannot bring a voided slot back.
    nonce: Nonce
    # Identifies the runner's database. It changes after a restore, when the runner no longer knows what it started.
    instance: Count = 0
    count: Annotated[int, Meta(ge=1, le=MAX_BATCH)] = 1
    # The nonce of the demand that it answers. A call-back answers none.
    demand: Nonce | None = None

    def slots(self) -> list[Slot]:
        return [Slot(slot_nonce(self.nonce, index), self.instance) for index in range(self.count)]


class Refusal(Model, frozen=True):
    reason: Text
    # The cluster would take the job if it had room, and will call the home back when it has.
    busy: bool = False
    # With `busy`: what is lacking is not room, but quota.
    over_quota: bool = False


class Reserved(Model, frozen=True):
    reservation: bytes | None = None
    # With a reservation, it is for the demand's other jobs.
    refusal: Refusal | None = None


class Room(Model, frozen=True):
    """A kind of job for which a home waits at a full runner."""

    app: AppName
    resources: Resources
    runtime_s: Count | None = None
    at_once: bool = False
    user: Text = ""
    framework: FrameworkId = ""
    nodes: NodeCount = 1

    @property
    def total(self) -> Resources:
        return self.resources if self.nodes == 1 else self.resources * self.nodes


class CallBack(Model, frozen=True):
    """A runner tells a home on its wait list that its turn has come."""

    # The home's demands that fit now, and those for which the runner would save up room.
    now: Annotated[tuple[Room, ...], Meta(max_length=MAX_ROOMS)]
    later: Annotated[tuple[Room, ...], Meta(max_length=MAX_ROOMS)] = ()
    # The runner has guessed which demand the home will choose, and holds slots for it. That saves a round trip.
    room: Room | None = None
    reservation: Reservation | None = None


class Wanted(Model, frozen=True):
    # How many of the reservation's slots the home takes, from the first on. The runner frees the others.
    slots: Count = 0
    # The demand whose turn is next at the home. None if it has no more.
    next: Room | None = None
    # How many jobs still wait for each demand in `now`, and then in `later`.
    waiting: Annotated[tuple[Count, ...], Meta(max_length=2 * MAX_ROOMS)] = ()


class AttemptId(Model, frozen=True):
    job: JobId
    number: Count


# The signed successions that prove that the caller has taken over a job from its first home.
Successions = Annotated[tuple[Annotated[bytes, Meta(max_length=8800)], ...], Meta(max_length=64)]


class Grant(Model, frozen=True):
    """The home's decision that an attempt runs on this runner. It carries the user's signed request.

    Each grant is signed by itself, so that the runner can show it to the successor of a lost home.
    """

    attempt: AttemptId
    # The nonce of its slot.
    reservation: Nonce
    request: Proof
    resources: Resources
    runtime_s: Count | None = None
    # For each file parameter, the origins' permits, in the order of the request's values.
    inputs: dict[Text, tuple[bytes, ...]] = {}
    # The groups that the user's org has put them in.
    groups: Annotated[tuple[Label, ...], Meta(max_length=256)] = ()
    # Copied from the reservation.
    instance: Count = 0
    epoch: Count = 0
    successions: Successions = ()
    part: Part | None = None
    # The home's list. A runner that lacks a feature does not know its fields, so it could not tell from the request.
    needs: Features = ()


class Decision(Model, frozen=True):
    """The runner's answer to a grant. With neither field, it has accepted."""

    refusal: Refusal | None = None
    # It has decided nothing, and the home must ask again.
    error: Text = ""


class Grants(Model, frozen=True):
    # Signed Interests, each with a Grant as its parameters.
    grants: Annotated[tuple[bytes, ...], Meta(max_length=MAX_BATCH)]


class Decisions(Model, frozen=True):
    decisions: Annotated[tuple[Decision, ...], Meta(max_length=MAX_BATCH)]


class StreamCopy(Model, frozen=True):
    """Where the home gets one of an attempt's streams. With neither field, it is the same as the log."""

    text: Annotated[bytes, Meta(max_length=SHORT_LOG_BYTES)] = b""
    listing: Listing | None = None


class Ending(Model, frozen=True):
    outcome: OpenEnum[Outcome]
    reason: Text
    exit_code: ExitCode | None = None
    outputs: Listing | None = None
    log: Listing | None = None
    ran_s: Annotated[float, Meta(ge=0, le=2**32)] = 0.0
    # The digest of the app that ran.
    app: Annotated[bytes, Meta(max_length=32)] = b""
    # A digest of the program and site settings that it ran with. Without one, the result is not cached.
    installation: Digest | None = None
    # The runner has a copy of the outputs in its lake.
    cached: bool = False
    # A short log is sent here, which saves the home two round trips.
    log_text: Annotated[bytes, Meta(max_length=SHORT_LOG_BYTES)] = b""
    # What the user should know about a success, such as the links that were left out of its outputs.
    note: Annotated[str, Meta(max_length=MAX_NOTE_CHARS)] = ""
    app_version: AppVersion = ""
    # Small outputs are sent here too, end to end in the order of their listing.
    output_bytes: Annotated[bytes, Meta(max_length=SMALL_OUTPUT_BYTES)] = b""
    # When the program ended, by the runner's clock. Its agent may have noticed much later.
    ended_at: Annotated[float, Meta(ge=0, le=2**37)] | None = None
    # The streams that are not empty. None if they could not be told apart.
    streams: dict[Stream, StreamCopy] | None = None
    # Why the streams lack some of what the program wrote.
    streams_cut: Annotated[str, Meta(max_length=200)] = ""
    # It was killed for using more memory than it had asked for.
    out_of_memory: bool = False
    # What all its processes used together, if the cluster can tell.
    peak_memory_bytes: Count | None = None
    cpu_seconds: CpuSeconds | None = None
    # What it left in its working folder, if it failed or was cancelled, and what was left out of that.
    partial: Listing | None = None
    partial_note: Annotated[str, Meta(max_length=MAX_NOTE_CHARS)] = ""
    # The cluster's admin ended it, and the job must not come back there.
    bars_job: bool = False

    def __post_init__(self) -> None:
        # The program may have run, so it is not started again unless the user asked to retry failures.
        replace_unknown(self, "outcome", Outcome, "failed")

    def listing_of(self, part: Collectable) -> Listing | None:
        if part == "outputs" or part == "partial":
            return self.outputs if part == "outputs" else self.partial
        return self.log if part == "log" else (self.streams or {}).get(part, StreamCopy()).listing


class Moved(Model, frozen=True):
    size_bytes: Count = 0
    took_s: Annotated[float, Meta(ge=0, le=2**32)] = 0.0


class Report(Model, frozen=True):
    attempt: AttemptId
    ending: Ending | None = None
    started: bool = False
    # Why it waits in the cluster's own queue.
    queued: Text = ""
    # The progress of fetching its inputs, and how much of them has crossed the network.
    staging: Text = ""
    moved: Moved = Moved()
    # Its node is out of touch, so the runner cannot tell whether it still runs.
    silent: bool = False


class Reports(Model, frozen=True):
    reports: Annotated[tuple[Report, ...], Meta(max_length=MAX_BATCH)]


class ReportAcks(Model, frozen=True):
    # For each report, whether the home wants nothing more of its attempt: it has the results, or no use for them.
    done: Annotated[tuple[bool, ...], Meta(max_length=MAX_BATCH)]


class LeaseRenewal(Model, frozen=True):
    attempts: Annotated[tuple[AttemptId, ...], Meta(max_length=MAX_RENEWALS)]


class RenewedLeases(Model, frozen=True):
    """For each attempt in the renewal, whether it has started. None means that the runner does not have it."""

    started: Annotated[tuple[bool | None, ...], Meta(max_length=MAX_RENEWALS)]
    # For each, whether its node is out of touch. Such an attempt's lease is not renewed.
    silent: Annotated[tuple[bool, ...], Meta(max_length=MAX_RENEWALS)] = ()
    # For each, whether it waits in the runner's own queue.
    queued: Annotated[tuple[bool, ...], Meta(max_length=MAX_RENEWALS)] = ()


class InputId(Model, frozen=True):
    attempt: AttemptId
    param: Text
    index: Count


class Delegated(Model, frozen=True):
    delegation: bytes = field(name="loan")
    holders: Holders = ()


class Collect(Model, frozen=True):
    attempt: AttemptId
    part: Collectable


class LogRange(Model, frozen=True):
    attempt: AttemptId
    offset: Count
    # `tail` reads the first. For `await-log`, `offset` is the sum of their sizes.
    files: Annotated[tuple[LogFile, ...], Meta(min_length=1, max_length=3)] = ("log",)


class LogGrowth(Model, frozen=True):
    """Whether the log has gone past the offset. The runner holds its answer until it has, or for LONG_HOLD_S."""

    has_grown: bool = False


class LogBytes(Model, frozen=True):
    content: bytes
    # The streams cannot be told apart, so all is served as stderr.
    is_merged: bool = False


# Home to runner.
# Like a user's submission, it is a compute Interest. The signer's role tells the two apart.
RESERVE = Call("compute", "agent", Reserve, Reserved)
REFER = Call("refer", "agent", Refer, Reserved)
RELEASE = Call("release", "agent", Slots, Nothing)
PROLONG = Call("prolong", "agent", Slot, Nothing)
GRANT = Call("grant", "agent", Grants, Decisions, 4 * MEDIUM_BYTES, MEDIUM_BYTES)
STOP = Call("stop", "agent", AttemptId, Nothing)
# If the attempt has not started, it ends as withdrawn, and a report confirms that.
WITHDRAW = Call("withdraw", "agent", AttemptId, Nothing)
# Renews the leases of those attempts that the runner still has.
RENEW_LEASES = Call("roll-call", "agent", LeaseRenewal, RenewedLeases, MEDIUM_BYTES)
COLLECT = Call("collect", "agent", Collect, Ticket)
AWAIT_LOG = Call("await-log", "agent", LogRange, LogGrowth)
TAIL = Call("tail", "agent", LogRange, LogBytes, reply_bytes=MEDIUM_BYTES)
# Runner to home.
CALL_BACK = Call("call-back", "agent", CallBack, Wanted, MEDIUM_BYTES)
INPUT = Call("input", "agent", InputId, Delegated)
REPORT = Call("report", "agent", Reports, ReportAcks, LARGE_BYTES)
