"""Puts an objection into words: which side said no, by which clause, and with what values."""

from collections.abc import Iterable

from msgspec.structs import replace

from lidc_agent.classad import ERROR, Ad, is_true, parse, unparse
from lidc_agent.classad.limits import MAX_STEPS
from lidc_agent.classad.outline import clauses
from lidc_agent.matching.ads import CLUSTER_ATTRIBUTES, JOB_ATTRIBUTES, JobAd, NodeAd
from lidc_agent.matching.hours import format_minute
from lidc_agent.matching.match import Objection
from lidc_agent.matching.opening import CLOCK_FUNCTIONS
from lidc_agent.matching.quotas import exceeded
from lidc_agent.matching.rules import Check
from lidc_agent.protocol import conda
from lidc_agent.protocol.jobs import Verdict
from lidc_agent.protocol.partitions import Closure, Partition
from lidc_agent.protocol.resources import UNLIMITED, Resources
from lidc_agent.protocol.versions import IMAGES, MULTI_NODE
from lidc_agent.units import MIB, format_duration, format_size

_SHOWN_VALUES = 8
_WHOSE = {
    "job": "the job's --require",
    "data": "the constraint of the dataset",
    "send": "our [send] rule",
    "accept": "its [accept] rule",
}
_JOBS_OWN = {name.lower() for name in JOB_ATTRIBUTES.keys() - CLUSTER_ATTRIBUTES.keys()}


def explain(objection: Objection, show_private: bool = False) -> Verdict:
    verdict = Verdict(str(objection.seen.cluster), "", side=objection.side, cause=objection.cause)
    if objection.check and objection.node:
        return _of_rule(verdict, objection, objection.check, objection.node, show_private)
    return replace(verdict, text=_sentence(objection)[:3000])


def sentence(verdict: Verdict) -> str:
    """The verdict on one line."""
    detail = verdict.message or (verdict.clause and f"{verdict.clause} does not hold")
    values = ", ".join(f"{name} is {value}" for name, value in verdict.values.items())
    return (verdict.text + (f": {detail}" if detail else "") + (f" ({values})" if values else ""))[:4000]


def failing_clause(text: str, my: Ad, target: Ad) -> str:
    return next((part for part in clauses(text) if not is_true(parse(part).evaluate(my, target))), text)


def _of_rule(
    verdict: Verdict, objection: Objection, check: Check, node: NodeAd, show_private: bool
) -> Verdict:
    rule, whose = check.rule, _WHOSE[objection.side]
    if rule.private and not show_private:
        return replace(
            verdict, text=f"{whose.replace(' [', ' private [')} says no", message=rule.message[:500]
        )
    ads = {"the job's": objection.job.ad, "the cluster's": node.ad}
    (me, my), (other, target) = reversed(ads.items()) if objection.side == "accept" else ads.items()
    values = {}
    if check.expr is None:
        clause = f"hours = {', '.join(rule.hours)}"
        values["the cluster's time"] = format_minute(objection.seen.minute)
    else:
        clause = failing_clause(rule.expr, my, target)
        if parse(clause).evaluate(my, target) is ERROR:
            values["its value"] = f"error, from a wrong type or from over {MAX_STEPS:,} steps"
    for text in filter(None, (clause if check.expr else "", rule.when)):
        if parse(text).functions & CLOCK_FUNCTIONS:
            now = objection.seen.time
            values["the cluster's date"] = f"{now.local:%Y-%m-%d %H:%M} {now.zone if now.offset_s else 'UTC'}"
        for scope, name in parse(text).references:
            if name.isidentifier() and name.isascii() and len(values) < _SHOWN_VALUES:
                # A bare name that neither side has is shown as the other side's, unless only a job could have it.
                mine = name in my or (me == "the job's" and name.lower() in _JOBS_OWN)
                owner, ad = (me, my) if scope == "MY" or (not scope and mine) else (other, target)
                values[f"{owner} {name[:64]}"] = unparse(parse(f"MY.{name}").evaluate(ad))[:60]
    return replace(
        verdict,
        text=f"{whose} {rule.name[:200]!r} says no" if rule.name else f"{whose} says no",
        rule=rule.name[:200],
        clause=" ".join(clause.split())[:300],
        when=" ".join(rule.when.split())[:300],
        values=values,
        message=rule.message[:500],
    )


def _foreign_platform(missing: frozenset[str], present: frozenset[str]) -> str | None:
    """The cluster's conda platform, if the job needs another."""
    platforms = {conda.feature_of(platform): platform for platform in conda.PLATFORMS}
    if missing.isdisjoint(platforms):
        return None
    return next((platform for feature, platform in platforms.items() if feature in present), None)


def _sentence(objection: Objection) -> str:
    job, seen, guard, ours = objection.job, objection.seen, objection.guard, objection.side == "send"
    org, there = job.owner.org.name, seen.cluster.org.name
    node = objection.node
    match objection.cause:
        case "closed" if ours:
            return f"{org} does not send jobs to {there}; our admin can run `lidc allow {there}`"
        case "closed":
            return f"it does not accept jobs from {org}; its admin can run `lidc allow {org}`"
        case "app" if guard:
            apps = _listed(guard.gate.apps or ()) or "no app"
            return (
                f"our [send] terms let only {apps} go to {there}"
                if ours
                else f"it lets {org} run only {apps}"
            )
        case "user" if guard and job.owner.name.lower() in guard.barred:
            return f"its admin has barred {job.owner}"
        case "user" if guard:
            named = ["some users by name"] if guard.users else []
            named += [f"the group {g}" for g in guard.gate.groups or ()]
            return (
                f"{'our [send]' if ours else 'its [accept]'} terms are for {_listed(named) or 'no user'}, "
                f"and not for {job.owner} (groups: {_listed(job.groups) or 'none'})"
            )
        case "code":
            return f"{job.request.app} runs the user's own code, and its terms with {org} do not name it in `apps`"
        case "feature" if MULTI_NODE in job.features - seen.features:
            return (
                f"it cannot run one job on several nodes; only Slurm clusters have the feature {MULTI_NODE}"
            )
        case "feature" if IMAGES in job.features - seen.features:
            return "it cannot run a container image, which takes Kubernetes, or Slurm with Apptainer"
        case "feature" if platform := _foreign_platform(job.features - seen.features, seen.features):
            return (
                f"its platform is {platform}, and the job's conda environment was solved for another; "
                f"to run there, give --conda-platform {platform}"
            )
        case "feature":
            missing = sorted(job.features - seen.features)
            return (
                f"its lidc-agent lacks the {'feature' if len(missing) == 1 else 'features'} {_listed(missing)}, "
                "which the job needs; its admin can upgrade it"
            )
        case "isolation":
            user = seen.terms.unisolated.user if seen.terms.unisolated else None
            return (
                f"it cannot isolate jobs of {job.request.app}{f', and runs them only for {user}' if user else ''}; "
                'its admin can install bubblewrap where jobs run, or set isolation = "none" in lidc.toml'
            )
        case "nodes" if node:
            return _wrong_node_count(job, node.partition, job.app in seen.code_apps)
        case "job size" if node:
            return _wrong_total(job.total, node)
        case "closure" if node and node.partition.closure:
            limit_s = job.runtime_s or node.default_runtime_s or node.partition.default_runtime_s
            return _closed(node.partition.closure, seen.now, limit_s, is_timed=bool(job.runtime_s))
        case "time" if node:
            asked, allowed = format_duration(job.runtime_s or 0), format_duration(node.max_runtime_s or 0)
            return f"the job asks for {asked}, and it allows {allowed}"
        case "untimed":
            return "it has a quota of CPU-hours, so the job needs a limit on its time; give --time"
        case "quota" if node:
            cpu_s = job.total.cpu * (job.runtime_s or node.default_runtime_s or 0)
            whole, each = (
                exceeded(q, job.total, 1, cpu_s) for q in (seen.terms.quota, seen.terms.user_quota)
            )
            return "the job alone is over " + (
                f"{org}'s quota of {whole}" if whole else f"a user's quota of {each}"
            )
    return _too_large(
        job.resources, [node.size for nodes in seen.alternatives_for(job.app) for node in nodes]
    )


def _wrong_node_count(job: JobAd, partition: Partition, runs_user_code: bool) -> str:
    if job.nodes < partition.min_nodes:
        return f"a job of this size must ask for at least {partition.min_nodes} nodes there"
    if partition.max_nodes == 1 and runs_user_code:
        return (
            f"it runs a job of {job.request.app} on one node only. On several, users' own code would reach the "
            "nodes' network, which its admin can allow with `mpi = true` under the app's [site]"
        )
    most = min(partition.max_nodes, partition.nodes_with(job.resources))
    return f"the job asks for {job.resources.on(job.nodes)}, and it allows {most} of that size"


def _wrong_total(total: Resources, node: NodeAd) -> str:
    least = node.partition.least
    if least and not least.fits(total):
        enough = Resources(*map(max, total.amounts(), least.amounts()))
        return f"the job asks for {total}, and it takes no job below {enough}"
    most = total.capped(node.partition.most or total).capped(node.total or total)
    return f"the job asks for {total} in all, and it allows {most}"


def _closed(closure: Closure, now: float, limit_s: int | None, is_timed: bool) -> str:
    text = f"its nodes are {closure.describe(now)}"
    if closure.starts_at <= now:
        return text
    runs = f"may run for {format_duration(limit_s)}" if limit_s else "may run for ever"
    return f"{text}, and the job {runs}" + ("" if is_timed else ", since it has no --time")


def _too_large(wanted: Resources, sizes: list[Resources]) -> str:
    largest = [size for size in dict.fromkeys(sizes) if not any(size.fits(s) and s != size for s in sizes)]
    if not largest:
        return "it has no usable node"

    def has(size: Resources) -> str:
        no_gpu = ", no GPU" if wanted.gpu and not size.gpu else ""
        disk = wanted.disk_mib and size.disk_mib < UNLIMITED.disk_mib
        return (
            str(replace(size, disk_mib=0))
            + no_gpu
            + (f", {format_size(size.disk_mib * MIB)} disk" if disk else "")
        )

    nodes = "node has" if len(largest) == 1 else "nodes have"
    return f"the job needs {wanted}, and its largest {nodes} {'; or '.join(map(has, largest[:4]))}"


def _listed(names: Iterable[str]) -> str:
    return ", ".join(names)[:1000]
