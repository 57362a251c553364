"""Policies as agents send them: a cluster's terms for one partner, and an org's policy for its own clusters."""

from typing import Annotated

from msgspec import Meta, field

from lidc_agent.protocol.calls import MEDIUM_BYTES, Call, Nothing
from lidc_agent.protocol.codec import Count, Model, Signable, Text
from lidc_agent.protocol.gossip import Attributes
from lidc_agent.protocol.identity import Fingerprint, Label, Org, Principal
from lidc_agent.protocol.partitions import Partition
from lidc_agent.protocol.resources import Resources

# The limits for one table of one policy file. The rules of _all.toml count separately.
MAX_RULES, MAX_SHOWS = 64, 4
MAX_ALTERNATIVES = 256
# In a list of apps: every one, except those that run users' own code.
ANY_APP = "*"
DEFAULT_PERIOD_S = 30 * 86400

Names = Annotated[tuple[Text, ...], Meta(max_length=10_000)]


class Rule(Model, frozen=True):
    """A condition on a job. It is the expression `expr` or, without one, that the cluster's clock is within `hours`."""

    expr: Text = ""
    hours: Annotated[tuple[Text, ...], Meta(max_length=32)] = ()
    name: Text = ""
    when: Text = ""
    message: Text = ""
    private: bool = False


class Gate(Model, frozen=True, cache_hash=True):
    """Says which jobs are allowed. A list that is None allows all. A user may be listed by name or by group."""

    apps: Names | None = None
    users: Names | None = None
    groups: Names | None = None
    rules: Annotated[tuple[Rule, ...], Meta(max_length=2 * MAX_RULES)] = ()
    # Users who are refused whatever the lists above say.
    barred: Names = ()


class Quota(Model, frozen=True):
    """The most that jobs may hold at once, and the CPU time that they may use in any one period."""

    cpu: Count | None = None
    memory_mib: Count | None = None
    gpu: Count | None = None
    jobs: Count | None = None
    cpu_s: Count | None = None
    period_s: Count | None = None
    # In the cluster's lake.
    storage_mib: Count | None = None


class Shown(Model, frozen=True):
    """One set of attributes, nodes and limits that a cluster shows to an org."""

    attributes: Attributes = {}
    partition: Partition = Partition()
    # The limit that the agent gives to a job that has none. None leaves that to the batch system.
    default_runtime_s: Count | None = None
    # The most that the org may hold there at once.
    total: Resources | None = None
    # The apps whose jobs can go to this partition, in lower case. None means all.
    apps: Names | None = None


class Unisolated(Model, frozen=True):
    """Apps whose jobs the cluster cannot isolate, and therefore runs for one user at most."""

    apps: Names = ()
    # That user. Only the user's own org is told.
    user: Principal | None = None


class Terms(Model, frozen=True):
    """What a cluster shows one org. Without a gate, it accepts none of that org's jobs."""

    gate: Gate | None = None
    alternatives: Annotated[tuple[Shown, ...], Meta(max_length=MAX_ALTERNATIVES)] = ()
    quota: Quota = Quota()
    user_quota: Quota = Quota()
    # The expression by which the cluster wants the org's waiting jobs ordered.
    rank: Text = ""
    # If False, an app that runs the user's own code is allowed only when the gate names it.
    any_code: bool = False
    # The gate's private rules have been left out.
    has_private: bool = False
    unisolated: Unisolated | None = None


class OfUser(Model, frozen=True):
    # A user of the caller's org. If empty, only the quota of the whole org counts.
    user: Annotated[str, Meta(max_length=255)] = ""


class Allowance(Model, frozen=True):
    """How much more an org may hold at a cluster now, whatever room the cluster has."""

    left: Resources = Resources()
    # Says which quota allows no further job, if one does not.
    used_quota: Text = ""


class Partner(Model, frozen=True):
    org: Org
    send: Gate | None = None


class OrgPolicy(Signable, frozen=True):
    """The partners, user groups and blocks of a whole org. An issuer signs it, and only the org's agents see it."""

    KIND = "charter"

    version: Count
    # The org itself is among them.
    partners: tuple[Partner, ...] = ()
    groups: dict[Label, Names] = {}
    blocked: tuple[Fingerprint, ...] = ()


class SignedOrgPolicy(Model, frozen=True):
    wire: bytes = field(name="charter", default=b"")


TERMS = Call("terms", "agent", Nothing, Terms, reply_bytes=MEDIUM_BYTES)
ALLOWANCE = Call("allowance", "agent", OfUser, Allowance)
ORG_POLICY = Call("charter", "own agent", Nothing, SignedOrgPolicy, reply_bytes=MEDIUM_BYTES)
