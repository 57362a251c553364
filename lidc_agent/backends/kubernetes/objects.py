"""The fields of Kubernetes' objects that the backend reads."""

from datetime import datetime
from typing import Generic, TypeVar

from msgspec import Raw, Struct, field


class Part(Struct, frozen=True, rename="camel", gc=False):
    pass


class Status(Part, frozen=True):
    code: int = 0
    message: str = ""


class Metadata(Part, frozen=True):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    labels: dict[str, str] = {}
    # When its grace period ends.
    deletion_timestamp: datetime | None = None
    deletion_grace_period_seconds: int = 0
    next_page: str = field(default="", name="continue")


class Object(Part, frozen=True):
    metadata: Metadata = Metadata()


Kind = TypeVar("Kind", bound=Object)


class Page(Object, Generic[Kind], frozen=True):
    items: list[Kind] = []


class Change(Part, frozen=True):
    type: str
    object: Raw


class Condition(Part, frozen=True):
    type: str
    status: str
    reason: str = ""
    message: str = ""
    last_transition_time: datetime | None = None


class Conditions(Part, frozen=True):
    conditions: list[Condition] = []

    def condition(self, kind: str, status: str = "True") -> Condition | None:
        return next((c for c in self.conditions if (c.type, c.status) == (kind, status)), None)


class JobStatus(Conditions, frozen=True):
    start_time: datetime | None = None
    completion_time: datetime | None = None


class JobSpec(Part, frozen=True):
    suspend: bool = False


class Job(Object, frozen=True):
    spec: JobSpec = JobSpec()
    status: JobStatus = JobStatus()


class Amounts(Part, frozen=True):
    requests: dict[str, str] = {}
    limits: dict[str, str] = {}


class Container(Part, frozen=True):
    resources: Amounts = Amounts()
    restart_policy: str = ""


class PodSpec(Part, frozen=True):
    node_name: str = ""
    containers: list[Container] = []
    init_containers: list[Container] = []
    resources: Amounts = Amounts()
    overhead: dict[str, str] = {}
    priority_class_name: str = ""
    active_deadline_seconds: int | None = None


class Phase(Part, frozen=True):
    reason: str = ""
    message: str = ""
    exit_code: int = 0
    started_at: datetime | None = None
    finished_at: datetime | None = None


class ContainerState(Part, frozen=True):
    waiting: Phase | None = None
    running: Phase | None = None
    terminated: Phase | None = None


class ContainerStatus(Part, frozen=True):
    name: str = ""
    state: ContainerState = ContainerState()
    image_id: str = field(default="", name="imageID")


class PodStatus(Conditions, frozen=True):
    phase: str = ""
    reason: str = ""
    message: str = ""
    container_statuses: list[ContainerStatus] = []
    init_container_statuses: list[ContainerStatus] = []


class Pod(Object, frozen=True):
    spec: PodSpec = PodSpec()
    status: PodStatus = PodStatus()

    @property
    def ended(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")


class Taint(Part, frozen=True):
    key: str
    effect: str
    value: str = ""


class NodeSpec(Part, frozen=True):
    unschedulable: bool = False
    taints: list[Taint] = []


class Image(Part, frozen=True):
    # Its tags, and its names with a digest.
    names: list[str] | None = None


class NodeStatus(Conditions, frozen=True):
    images: list[Image] = []
    allocatable: dict[str, str] = {}


class Node(Object, frozen=True):
    spec: NodeSpec = NodeSpec()
    status: NodeStatus = NodeStatus()


class Scope(Part, frozen=True):
    scope_name: str
    operator: str = "Exists"
    values: list[str] = []


class ScopeSelector(Part, frozen=True):
    match_expressions: list[Scope] = []


class QuotaSpec(Part, frozen=True):
    hard: dict[str, str] = {}
    scopes: list[str] = []
    scope_selector: ScopeSelector = ScopeSelector()


class Quota(Object, frozen=True):
    spec: QuotaSpec = QuotaSpec()


class Limit(Part, frozen=True):
    type: str
    min: dict[str, str] = {}
    max: dict[str, str] = {}
    default: dict[str, str] = {}
    max_limit_request_ratio: dict[str, str] = {}


class LimitRangeSpec(Part, frozen=True):
    limits: list[Limit] | None = None


class LimitRange(Object, frozen=True):
    spec: LimitRangeSpec = LimitRangeSpec()


class Event(Object, frozen=True):
    type: str = ""
    # How often it has happened.
    count: int = 1
    reason: str = ""
    message: str = ""


class ClaimStatus(Part, frozen=True):
    phase: str = ""
    access_modes: list[str] = []


class Claim(Object, frozen=True):
    status: ClaimStatus = ClaimStatus()


class Verdict(Part, frozen=True):
    allowed: bool = False


class AccessReview(Part, frozen=True):
    status: Verdict = Verdict()


class Secret(Part, frozen=True):
    data: dict[str, str] = {}


class Port(Part, frozen=True):
    port: int
    node_port: int = 0


class ServiceSpec(Part, frozen=True):
    type: str
    ports: list[Port]


class Ingress(Part, frozen=True):
    ip: str = ""
    hostname: str = ""


class Balancer(Part, frozen=True):
    ingress: list[Ingress] = []


class ServiceStatus(Part, frozen=True):
    load_balancer: Balancer = Balancer()


class Service(Part, frozen=True):
    spec: ServiceSpec
    status: ServiceStatus = ServiceStatus()
