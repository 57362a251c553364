"""What the scheduler asks its driver to do."""

from collections.abc import Callable
from dataclasses import dataclass

from lidc_agent.home.events import Granted, InputsLost
from lidc_agent.home.job import Attempt, JobRecord
from lidc_agent.home.scheduler.queue import Fit, Queue, Target
from lidc_agent.overlay.view import Cluster
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.placement import DEMAND_S, Slot

# How often to ask again after a refusal. This keeps our place in the cluster's wait list, and picks up
# time-of-day rules.
ASK_AGAIN_S = DEMAND_S * 0.75


@dataclass(frozen=True)
class Request:
    """An action that the driver answers with exactly one `Reply`. Its queue does nothing else until then."""

    queue: Queue


@dataclass(frozen=True)
class FetchTerms(Request):
    clusters: list[Cluster]
    # Wait longer for a cluster that has just given a reservation, since we know that it is up.
    patient: bool = False


@dataclass(frozen=True)
class Reserve(Request):
    target: Target
    # Whether the cluster may pass the request on when it cannot take the job.
    forward: bool
    # For how many jobs.
    jobs: int


@dataclass(frozen=True)
class Refer(Request):
    """Ask our super-peer to get a reservation from one of these clusters in other zones."""

    super_peer: Principal
    clusters: list[Cluster]


@dataclass(frozen=True)
class Prolong(Request):
    runner: Principal
    slot: Slot


@dataclass(frozen=True)
class Withdraw(Request):
    """Ask for a job back from its runner's own queue."""

    attempt: Attempt


@dataclass(frozen=True)
class OfferToFramework(Request):
    job: JobRecord
    fit: Fit
    slot: Slot


@dataclass(frozen=True)
class ChooseSet(Request):
    """Run a gang's search for a set of clusters. It takes too long for the event loop."""

    search: object
    run: Callable[[], list[Principal] | str]


@dataclass(frozen=True)
class Commit(Request):
    """Apply an event to each of these jobs' records, in one commit. The slot of a stale grant is released."""

    events: dict[str, Granted | InputsLost]


@dataclass(frozen=True)
class GrantGang(Request):
    job: JobRecord
    # In the order of the parts.
    slots: dict[Principal, Slot]


@dataclass(frozen=True)
class Release:
    runner: Principal
    slots: list[Slot]


@dataclass(frozen=True)
class AuditRefusal:
    owner: Principal
    text: str


@dataclass(frozen=True)
class ReasonChanged:
    queue: Queue


@dataclass(frozen=True)
class SetTimer:
    """Replaces the queue's earlier timer. With no time, it only cancels that."""

    queue: Queue
    at: float | None


Action = Request | Release | AuditRefusal | ReasonChanged | SetTimer
