"""The checks of `lidc doctor` for Kubernetes: our permissions, and the volume claim."""

from collections.abc import AsyncIterator, Mapping

from lidc_agent.backends.interface import Finding
from lidc_agent.backends.kubernetes.api import Api, ApiError
from lidc_agent.backends.kubernetes.capacity import is_usable
from lidc_agent.backends.kubernetes.cluster import Cluster
from lidc_agent.backends.kubernetes.objects import AccessReview, Claim
from lidc_agent.backends.options import KubernetesOptions

RIGHTS = {
    "jobs": ("create", "get", "list", "delete"),
    "pods": ("list", "watch", "delete"),
    "pods/log": ("get",),
    "events": ("list",),
    "resourcequotas": ("list", "watch"),
}
# Without these the agent works, unless the namespace has a LimitRange that refuses a job.
LIMIT_RIGHTS = {"limitranges": ("list", "watch")}


async def findings(api: Api, cluster: Cluster, options: KubernetesOptions) -> AsyncIterator[Finding]:
    usable = sum(is_usable(node, options) for node in cluster.nodes.items.values())
    if cluster.supply.problem:
        yield Finding("backend", "problem", cluster.supply.problem)
    else:
        nodes = "1 usable node" if usable == 1 else f"{usable} usable nodes"
        seen = nodes if cluster.sees_nodes else "namespace rights only"
        yield Finding("backend", "ok", f"Kubernetes, in the namespace {api.namespace}, with {seen}")
    try:
        lacking, for_limits = await _lacking(api, RIGHTS), await _lacking(api, LIMIT_RIGHTS)
    except ApiError:
        return
    grant = f"grant the agent's account these in {api.namespace}: {', '.join(lacking + for_limits)}"
    if lacking:
        yield Finding("rights", "problem", grant)
    elif for_limits:
        yield Finding("rights", "warning", f"the agent may accept jobs that a LimitRange refuses; {grant}")
    else:
        yield Finding("rights", "ok", f"the agent's account has all that it needs in {api.namespace}")
    try:
        claim = (await api.call("GET", api.path("persistentvolumeclaims", options.claim), Claim)).status
    except ApiError as error:
        if error.code == 404:
            yield Finding("storage", "problem", f"{error}; make it, or set `claim` under [kubernetes]")
        return
    if claim.phase != "Bound":
        yield Finding("storage", "warning", f"the claim {options.claim} is {claim.phase}; give it a volume")
    elif "ReadWriteMany" not in claim.access_modes and usable > 1:
        advice = "use a ReadWriteMany volume, or set `node` under [kubernetes]"
        yield Finding("storage", "problem", f"only one node can mount the claim {options.claim}; {advice}")


async def _lacking(api: Api, rights: Mapping[str, tuple[str, ...]]) -> list[str]:
    return [
        f"{verb} {kind}"
        for kind, verbs in rights.items()
        for verb in verbs
        if not await _may(api, verb, kind)
    ]


async def _may(api: Api, verb: str, kind: str) -> bool:
    resource, _, part = kind.partition("/")
    group = "batch" if resource == "jobs" else ""
    asked = {
        "namespace": api.namespace,
        "verb": verb,
        "group": group,
        "resource": resource,
        "subresource": part,
    }
    path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
    return (
        await api.call("POST", path, AccessReview, {"spec": {"resourceAttributes": asked}})
    ).status.allowed
