"""The symmetric match, and the order of preference among clusters that pass it."""

import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from lidc_agent.apps.catalog import select
from lidc_agent.apps.params import check_request, find_param
from lidc_agent.classad import Ad, as_rank, parse
from lidc_agent.errors import UsageError
from lidc_agent.matching.ads import JobAd
from lidc_agent.matching.policy import Accept, Send
from lidc_agent.matching.rules import Rule
from lidc_agent.protocol.data import Manifest
from lidc_agent.protocol.gossip import Capacity, Profile
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.offer import Offer
from lidc_agent.protocol.request import Request
from lidc_agent.protocol.resources import Resources
from lidc_agent.units import format_duration

# RTTs this close to the nearest are a tie: the difference is noise beside a job's run time.
TIE_MS, TIE_FACTOR = 2.0, 1.25
_KINDS = {"file": "a file", "files": "a file", "dir": "a folder"}


def choose_offer(
    offers: Iterable[Offer], request: Request, inputs: Mapping[str, Sequence[Manifest]]
) -> tuple[Offer, dict[str, tuple[str, ...]]]:
    """The newest offer that takes the request, and the values as it reads them.

    `inputs` has the datasets behind the file parameters. An offer must agree on which parameters those
    are, so that text never passes for a file's name.
    """
    values = request.params | {param: tuple(m.name.base for m in found) for param, found in inputs.items()}
    errors = []
    for offer in select(offers, request.app, request.version):
        try:
            checked = check_request(offer, values)
            for typed in values:
                wanted = _KINDS.get(offer.params[find_param(offer, typed) or typed].type, "text")
                for given in ["a folder" if m.folder else "a file" for m in inputs.get(typed, ())] or [
                    "text"
                ]:
                    if given != wanted:
                        raise UsageError(f"parameter {typed!r} of {offer} takes {wanted}, not {given}")
            return offer, checked
        except UsageError as error:
            errors.append(error)
    raise errors[0] if errors else UsageError(f"it does not offer {request.app_label}")


def size_objection(
    wanted: Resources, runtime_s: int | None, profile: Profile, capacity: Capacity
) -> str | None:
    """Why the job could not run there even if the cluster were empty."""
    if not capacity.could_fit(wanted):
        if not capacity.shapes:
            return "it has no usable node"
        largest = max((shape.size for shape in capacity.shapes), key=lambda size: (size.cpu, size.memory_mib))
        return f"the job needs {wanted}, and its largest node has {largest}"
    if runtime_s and profile.max_runtime_s and runtime_s > profile.max_runtime_s:
        limit = format_duration(profile.max_runtime_s)
        return f"the job asks for {format_duration(runtime_s)}, and it allows {limit}"
    return None


def job_objection(job: JobAd, cluster: Ad) -> str | None:
    if job.request.require and (found := Rule(parse(job.request.require)).objection(job.ad, cluster)):
        return f"the job's --require {found}"
    return None


def send_objection(job: JobAd, to: Principal, cluster: Ad, send: Send | None) -> str | None:
    if send is None:
        return f"{job.owner.org.name} does not send jobs to {to.org.name}; our admin can run `lidc allow {to.org.name}`"
    found = next(filter(None, (rule.objection(job.ad, cluster) for rule in send.rules)), None)
    return found and f"our [send] rule {found}"


def accept_objection(job: JobAd, cluster: Ad, accept: Accept) -> str | None:
    found = next(filter(None, (rule.objection(cluster, job.ad) for rule in accept.rules)), None)
    return found and f"its [accept] rule {found}"


def rank_of(expression: str, my: Ad, target: Ad) -> float:
    try:
        return as_rank(parse(expression).evaluate(my, target)) if expression else 0.0
    except UsageError:
        return 0.0


@dataclass(frozen=True)
class Candidate:
    cluster: Principal
    free: bool
    rank: float
    rtt_ms: float | None
    own: bool = False
    # The expected wait, if it has a place in its own queue.
    queue_wait_s: int | None = None


def best(candidates: list[Candidate], rng: random.Random) -> tuple[Candidate, str]:
    """Choose one that can start the job now or else queue it, then by rank, then the nearest; and say why."""
    free = [c for c in candidates if c.free]
    left = free or [c for c in candidates if c.queue_wait_s is not None] or candidates
    why = "the only match with room now" if free else "the only match with a place in its queue"
    if len(candidates) == 1:
        why = "the only cluster that matches"
    top = max(c.rank for c in left)
    if len(left) > 1:
        left, why = [c for c in left if c.rank == top], f"the best by the job's rank ({top:g})"
    if len(left) > 1 and not free:
        shortest = min(c.queue_wait_s or 0 for c in left)
        left, why = [c for c in left if (c.queue_wait_s or 0) == shortest], "the shortest expected wait"
    if len(left) > 1:
        nearest = min((c.rtt_ms for c in left if c.rtt_ms is not None), default=None)
        if own := [c for c in left if c.own]:
            left = own
        elif nearest is not None:
            left = [c for c in left if c.rtt_ms is not None and c.rtt_ms <= nearest * TIE_FACTOR + TIE_MS]
        why = "the nearest match" if len(left) == 1 else f"one of {len(left)} equally near matches"
    return rng.choice(left), why
