"""The runner's record of an attempt. `lifecycle` says how it changes, and `store` which parts of it are on disk."""

from typing import Literal

from msgspec import Struct

from lidc_agent.apps.definition import App
from lidc_agent.backends.interface import Exit, Workspace
from lidc_agent.protocol.calls import Proof
from lidc_agent.protocol.codec import Model
from lidc_agent.protocol.identity import Chain, Principal
from lidc_agent.protocol.jobs import State
from lidc_agent.protocol.partitions import NO_BOOKING, Booking
from lidc_agent.protocol.placement import AttemptId, Ending, Moved, Report, Room
from lidc_agent.protocol.resources import Resources
from lidc_agent.protocol.sets import Part

Phase = Literal["accepted", "aborted", "launching", "launched", "exited", "ended", "reported", "settled"]


class Work(Model, frozen=True):
    """What an accepted grant asks this cluster to run."""

    owner: Principal
    app: str
    digest: bytes
    outputs: tuple[str, ...]
    values: dict[str, tuple[str, ...]]
    # The permits for each file parameter, under the name that the request used for it.
    inputs: dict[str, tuple[bytes, ...]]
    resources: Resources
    runtime_s: int | None
    # The owner's certificates. If one of them is revoked, the attempt is stopped.
    certs: Chain = ()
    request_id: bytes = b""
    # The grant as the home signed it. If that home is lost, its successor rebuilds the job from this.
    grant: Proof | None = None
    part: Part | None = None
    framework: str = ""
    app_version: str = ""
    nodes: int = 1
    booking: Booking = NO_BOOKING
    accepted_at: float | None = None
    # The user brought the program, so all that it writes is hers.
    user_code: bool = False

    @property
    def room(self) -> Room:
        return Room(
            self.app.lower(),
            self.resources,
            self.runtime_s,
            False,
            self.owner.name,
            self.framework,
            self.nodes,
        )

    @property
    def size(self) -> str:
        return self.resources.on(self.nodes)


class Attempt(Struct, frozen=True):
    id: AttemptId
    # The agent that took the job from its user, even if a successor grants its attempts now.
    home: Principal
    work: Work
    workspace: Workspace
    phase: Phase = "accepted"
    # It has nothing to fetch or check before its launch, so one commit serves for both its acceptance and its launch.
    launches_at_once: bool = False
    stopping: bool = False
    # Why this cluster stops it. Empty if its home asked for that.
    stop_cause: str = ""
    # The admin has ended it, so its job must not come back.
    bars_job: bool = False
    withdrawing: bool = False
    # The app as it was defined when the inputs were staged. It is launched with that definition.
    app: App | None = None
    # How far staging has come, and how much has crossed the network for it.
    staging: str = ""
    moved: Moved = Moved()
    # Why it waits in the cluster's own queue.
    queued: str = ""
    started: bool = False
    # Its node is out of touch.
    silent: bool = False
    # The home has not yet heard the five fields above.
    has_news: bool = False
    exit: Exit | None = None
    # The exit, with listings of the log and the outputs.
    ending: Ending | None = None
    # Once it has exited: the Slurm job's id, or the pod's name.
    backend_id: str = ""

    @property
    def report(self) -> Report:
        return Report(self.id, self.ending, self.started, self.queued, self.staging, self.moved, self.silent)


def final_state(ending: Ending) -> State:
    """As the admin's list shows it."""
    if ending.bars_job or ending.outcome in ("cancelled", "withdrawn"):
        return "Cancelled"
    return "Completed" if ending.outcome == "succeeded" else "Failed"
