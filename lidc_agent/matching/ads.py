"""The attributes by which a job and a cluster see each other."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from msgspec import structs

from lidc_agent.classad import AbsTime, Ad, parse
from lidc_agent.errors import UsageError
from lidc_agent.matching.hours import DAY, minute_of_week
from lidc_agent.matching.quotas import NO_QUOTA
from lidc_agent.matching.rules import Check, guard_of
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.offer import Offer
from lidc_agent.protocol.request import Request
from lidc_agent.protocol.resources import Resources
from lidc_agent.protocol.terms import Rule, Shown, Terms

# By name, with the kind of value.
JOB_ATTRIBUTES = {
    **dict.fromkeys(("Owner", "Org", "Cluster", "Group", "App"), "string"),
    **dict.fromkeys(
        ("RequestCpus", "RequestMemory", "RequestDisk", "RequestGpus", "RequestRuntime", "RequestNodes"),
        "number",
    ),
    "OwnerGroups": "list",
    "RequestImage": "string",
    "RequestConda": "boolean",
}
CLUSTER_ATTRIBUTES = {
    **dict.fromkeys(("Org", "Cluster", "Group"), "string"),
    **dict.fromkeys(
        ("RttMs", "LocalHour", "LocalWeekday", "Cpus", "Memory", "Disk", "Gpus", "MaxRuntime"), "number"
    ),
    **dict.fromkeys(("TotalCpus", "TotalMemory", "TotalGpus"), "number"),
}
# Names that a cluster may not declare. If it had an `Owner`, a bare Owner in a rule would not mean the job's.
CLUSTER_RESERVED = (*CLUSTER_ATTRIBUTES, "Owner", "OwnerGroups")
_JOB_FIXED = frozenset(name.lower() for name in JOB_ATTRIBUTES)
_CLUSTER_FIXED = frozenset(name.lower() for name in CLUSTER_RESERVED)


def check_not_built_in(names: Iterable[str], built_in: Iterable[str]) -> None:
    fixed = {name.lower(): name for name in built_in}
    for name in names:
        if name.lower() in fixed:
            raise UsageError(f"the attribute {fixed[name.lower()]} is built in, and cannot be set")


@dataclass(frozen=True)
class JobAd:
    """A job in one of its sizes."""

    owner: Principal
    home: Principal
    request: Request
    resources: Resources
    runtime_s: int | None
    groups: tuple[str, ...] = ()
    # The home's group of clusters.
    group: str | None = None
    # The constraints of the datasets that it reads.
    data: tuple[Rule, ...] = ()

    @cached_property
    def data_checks(self) -> tuple[Check, ...]:
        return tuple(Check(Rule(rule.expr, name=rule.name, message=rule.message)) for rule in self.data)

    @cached_property
    def as_data_sees_it(self) -> "JobAd":
        """The ad for a dataset's rule, without the job's own attributes. Otherwise `--attr Region=EU` would satisfy
        `Region == "EU"` on any cluster, since a bare name is looked up in the job first.
        """
        if any("eval" in parse(rule.expr).functions for rule in self.data):  # It could read any name.
            return replace(self, request=structs.replace(self.request, attrs={}))
        references = (reference for rule in self.data for reference in parse(rule.expr).references)
        bare = {name.lower() for scope, name in references if not scope}
        attrs = {name: value for name, value in self.request.attrs.items() if name.lower() not in bare}
        return replace(self, request=structs.replace(self.request, attrs=attrs))

    @cached_property
    def per_image(self) -> tuple["JobAd", ...]:
        """A rule sees one image at a time, and must hold for each. Empty unless the job has several."""
        request = self.request
        if len(request.images) < 2:
            return ()
        others = {key: values for key, values in request.params.items() if key.lower() != "image"}
        return tuple(
            replace(self, request=structs.replace(request, params=others | {"image": (image,)}))
            for image in request.images
        )

    @cached_property
    def app(self) -> str:
        return self.request.app.lower()

    @cached_property
    def nodes(self) -> int:
        return self.request.nodes or 1

    @cached_property
    def total(self) -> Resources:
        """On all its nodes together. This is what rules and quotas see."""
        return self.resources * self.nodes

    @cached_property
    def features(self) -> frozenset[str]:
        return frozenset(self.request.features)

    @cached_property
    def require(self) -> Check | None:
        return Check(Rule(self.request.require)) if self.request.require else None

    @cached_property
    def ad(self) -> Ad:
        return Ad(
            {name: value for name, value in self.request.attrs.items() if name.lower() not in _JOB_FIXED}
            | ({"Group": self.group} if self.group else {})
            | ({"RequestImage": self.request.images[0]} if self.request.images else {})
            | ({"RequestRuntime": self.runtime_s} if self.runtime_s else {})
            | {
                "Owner": self.owner.name,
                "OwnerGroups": self.groups,
                "Org": self.owner.org.name,
                "Cluster": str(self.home),
                "App": self.request.app,
                "RequestCpus": self.total.cpu,
                "RequestMemory": self.total.memory_mib,
                "RequestDisk": self.total.disk_mib * 1024,
                "RequestGpus": self.total.gpu,
                "RequestNodes": self.nodes,
                "RequestConda": self.request.uses_conda,
            }
        )


class Description:
    """A cluster as one org sees it, in one minute. Made once, for any number of jobs."""

    def __init__(
        self,
        cluster: Principal,
        terms: Terms,
        apps: Iterable[Offer],
        time: AbsTime,
        rtt_ms: float | None,
        group: str | None = None,
        features: Iterable[str] = (),
    ) -> None:
        # The end of the minute, so that a job which is taken at any time in it ends before a closure.
        self.now = time.seconds - time.seconds % 60 + 60
        self.group = group
        self.features = frozenset(features)
        self.cluster, self.terms, self.rtt_ms = cluster, terms, rtt_ms
        self.time, self.minute = time, minute_of_week(time)
        self.guard = guard_of(terms.gate) if terms.gate else None
        self.code_apps = frozenset(offer.name.lower() for offer in apps if offer.user_code)
        self.unisolated_apps = frozenset(map(str.lower, terms.unisolated.apps if terms.unisolated else ()))
        self.quotas = tuple(quota for quota in (terms.quota, terms.user_quota) if quota != NO_QUOTA)
        self.alternatives = tuple(map(self._nodes_of, terms.alternatives))
        self._depends_on_app = any(shown.apps is not None for shown in terms.alternatives)

    def alternatives_for(self, app: str) -> Sequence[tuple["NodeAd", ...]]:
        """The nodes that a job of the app can get, in each of the ways in which the cluster shows itself."""
        if not self._depends_on_app:
            return self.alternatives
        pairs = zip(self.terms.alternatives, self.alternatives, strict=True)
        return [nodes for shown, nodes in pairs if shown.apps is None or app in shown.apps]

    def _nodes_of(self, shown: Shown) -> tuple["NodeAd", ...]:
        sizes = sorted((group.size for group in shown.partition.groups), key=Resources.amounts, reverse=True)
        return tuple(NodeAd(self, shown, size) for size in sizes)


class NodeAd:
    """The cluster with one size of node. A job sees the largest that it fits on."""

    def __init__(self, seen: Description, shown: Shown, size: Resources) -> None:
        self.size, self.partition, self.total = size, shown.partition, shown.total
        self.max_runtime_s, self.default_runtime_s = shown.partition.max_runtime_s, shown.default_runtime_s
        self._facts = seen.cluster, seen.time, seen.rtt_ms, seen.group, shown.attributes, shown.total

    @cached_property
    def ad(self) -> Ad:
        cluster, now, rtt_ms, group, attributes, total = self._facts
        minute = minute_of_week(now)
        return Ad(
            {name: value for name, value in attributes.items() if name.lower() not in _CLUSTER_FIXED}
            | ({"Group": group} if group else {})
            | ({} if rtt_ms is None else {"RttMs": rtt_ms})
            | ({"MaxRuntime": self.max_runtime_s} if self.max_runtime_s else {})
            | (
                {"TotalCpus": total.cpu, "TotalMemory": total.memory_mib, "TotalGpus": total.gpu}
                if total
                else {}
            )
            | {
                "Org": cluster.org.name,
                "Cluster": str(cluster),
                "LocalHour": minute % DAY // 60,
                "LocalWeekday": minute // DAY + 1,
                "Cpus": self.size.cpu,
                "Memory": self.size.memory_mib,
                "Disk": self.size.disk_mib * 1024,
                "Gpus": self.size.gpu,
            },
            now,
        )
