"""What a job can get from one part of a cluster, such as a Slurm partition. Homes and runners apply the same test."""

from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from lidc_agent.protocol.codec import Count, Model, Text
from lidc_agent.protocol.resources import Resources
from lidc_agent.units import format_moment

MAX_SHAPES = 32
Obstacle = Literal["size", "nodes", "job size", "time", "closure"]
# A Unix time, up to the year 9999.
Moment = Annotated[int, Meta(ge=0, le=253_000_000_000)]


class Closure(Model, frozen=True):
    """A time during which nodes start no job. A job that could still be running when it begins is not taken."""

    # It follows "its nodes are", as in "reserved for maintenance".
    state: Text
    starts_at: Moment = 0
    ends_at: Moment | None = None

    def describe(self, now: float) -> str:
        begin = "" if self.starts_at <= now else f" from {format_moment(self.starts_at)}"
        return self.state + begin + (f" until {format_moment(self.ends_at)}" if self.ends_at else "")


class Booking(Model, frozen=True):
    """Where and under what name one org's jobs run, by its policy. It is never sent to that org."""

    # For Slurm. Whatever is empty is taken from lidc.toml.
    partitions: tuple[str, ...] = ()
    account: str = ""
    qos: str = ""
    # For Kubernetes.
    priority_class: str = ""
    node_selector: tuple[tuple[str, str], ...] = ()


NO_BOOKING = Booking()


class NodeGroup(Model, frozen=True):
    """Nodes of one size. The size is the most that one job can have of such a node."""

    size: Resources
    count: Count = 1


class Partition(Model, frozen=True):
    groups: Annotated[tuple[NodeGroup, ...], Meta(max_length=MAX_SHAPES)] = ()
    max_runtime_s: Count | None = None
    # The limit that the batch system gives to a job that has none.
    default_runtime_s: Count | None = None
    min_nodes: Count = 1
    max_nodes: Count = 1
    # For all of a job's nodes together.
    least: Resources | None = None
    most: Resources | None = None
    closure: Closure | None = None

    def obstacle(self, size: Resources, nodes: int, runtime_s: int | None, now: float) -> Obstacle | None:
        """Why a job could not start here even if the nodes were idle. `size` is for each of its nodes."""
        if not self.nodes_with(size):
            return "size"
        return self.obstacle_besides_size(size, nodes, runtime_s, now)

    def obstacle_besides_size(
        self, size: Resources, nodes: int, runtime_s: int | None, now: float
    ) -> Obstacle | None:
        if not self.min_nodes <= nodes <= self.max_nodes or (nodes > 1 and nodes > self.nodes_with(size)):
            return "nodes"
        if (self.least and not self.least.fits(size * nodes)) or (
            self.most and not (size * nodes).fits(self.most)
        ):
            return "job size"
        if runtime_s and self.max_runtime_s and runtime_s > self.max_runtime_s:
            return "time"
        if self.closure:
            longest_s = runtime_s or self.default_runtime_s
            if longest_s is None or now + longest_s > self.closure.starts_at:
                return "closure"
        return None

    def nodes_with(self, size: Resources) -> int:
        return sum(group.count for group in self.groups if size.fits(group.size))

    def capped(self, most: Resources) -> "Partition":
        """The same partition, with no node larger than `most`."""
        return replace(self, groups=grouped((group.size.capped(most), group.count) for group in self.groups))

    def closed(self, closure: Closure | None) -> "Partition":
        """The same partition with this closure, unless it has an earlier one."""
        if closure is None or (self.closure and self.closure.starts_at <= closure.starts_at):
            return self
        return replace(self, closure=closure)


def grouped(nodes: Iterable[tuple[Resources, int]]) -> tuple[NodeGroup, ...]:
    """Count the nodes of each size. Of too many sizes, those that a larger one contains are dropped first."""
    counts: Counter[Resources] = Counter()
    for size, count in nodes:
        counts[size] += count
    sizes = sorted(counts, key=Resources.amounts, reverse=True)
    if len(sizes) > MAX_SHAPES:
        sizes.sort(key=lambda size: any(size != other and size.fits(other) for other in counts))
    return tuple(NodeGroup(size, counts[size]) for size in sizes[:MAX_SHAPES])


def shortest(*limits_s: int | None) -> int | None:
    return min(filter(None, limits_s), default=None)
