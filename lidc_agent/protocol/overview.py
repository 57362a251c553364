"""Calls from a user to an agent, about the overlay's clusters and their groups."""

from typing import Literal

from lidc_agent.protocol.calls import LARGE_BYTES, Call, Nothing
from lidc_agent.protocol.codec import Count, Model, OpenEnum, Text, replace_unknown
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.offer import Offer
from lidc_agent.protocol.partitions import Closure
from lidc_agent.protocol.resources import Resources
from lidc_agent.protocol.versions import PROTOCOL_VERSION, Features, SoftwareVersion

ClusterState = Literal["alive", "suspect", "dead", "left"]


class ClusterView(Model, frozen=True):
    cluster: Principal
    state: OpenEnum[ClusterState]
    apps: tuple[Offer, ...]
    rtt_ms: float | None = None
    size: Resources = Resources()
    free: Resources = Resources()
    send: bool = False
    accept: bool = False
    # What the admin should know, such as that it is revoked, refuses us, or has a partner's name with another key.
    caution: Text = ""
    group: Text | None = None
    # `rtt_ms` is worked out from positions, and not measured from here.
    estimated: bool = False
    # The number of nodes. `size` is that of the largest, and `free` is the room on the emptiest.
    nodes: Count = 0
    # Our policy allows sending jobs there, but it accepts none of ours.
    shut: bool = False
    protocol: Count = PROTOCOL_VERSION
    version: SoftwareVersion = ""
    features: Features = ()
    pause: Closure | None = None
    # Which of our quotas there allows no further job. `free` is no more than what our quotas leave.
    used_quota: Text = ""
    # By APP@VERSION: why the user who asks could not run it there now. None if its terms are not known.
    refusals: dict[Text, Text] | None = None
    # We hear of its room, which may be none at all. Only clusters in our zone tell it.
    has_told_room: bool = False

    def __post_init__(self) -> None:
        replace_unknown(self, "state", ClusterState, "suspect")


class Within(Model, frozen=True):
    # The round-trip time within which clusters form a group. None means the one that the agents use.
    ms: float | None = None
    # Divide each group so that no two members are known to have a slower link.
    least_mbps: float | None = None


class Link(Model, frozen=True, array_like=True):
    one: Text
    other: Text
    mbps: float


class Groups(Model, frozen=True):
    # Each zone is a tuple of groups, each group of sites, and each site of clusters.
    zones: tuple[tuple[tuple[tuple[Text, ...], ...], ...], ...]
    super_peers: tuple[Text, ...] = ()
    unplaced: tuple[Text, ...] = ()
    # The pairs whose transfers have been measured, the slowest first.
    links: tuple[Link, ...] = ()


class Overview(Model, frozen=True):
    agent: Principal
    clusters: tuple[ClusterView, ...]
    # Files in apps/ and policies/ that are not in force, and why.
    problems: tuple[Text, ...] = ()
    # What only a running agent can notice: two orgs with one name, a missing org policy, or its own revocation.
    warnings: tuple[Text, ...] = ()


GROUPS = Call("groups", "own user", Within, Groups, reply_bytes=LARGE_BYTES)
OVERVIEW = Call("overview", "own user", Nothing, Overview, reply_bytes=LARGE_BYTES)
