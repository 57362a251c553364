"""What to say about a cluster: whether it takes our jobs, and has room for them.

`lidc peers`, `lidc apps`, the HTTP API and the dashboard all show these answers.
"""

from typing import Literal

from lidc_agent.protocol.offer import Offer
from lidc_agent.protocol.overview import ClusterView

Standing = Literal["left", "down", "suspect", "paused", "closed", "far", "quota", "full", "busy", "idle"]


def is_up(view: ClusterView) -> bool:
    return view.state in ("alive", "suspect")


def takes_our_jobs(view: ClusterView, now: float) -> bool:
    return view.send and is_up(view) and not (view.shut or view.caution or _is_paused(view, now))


def standing(view: ClusterView, now: float) -> Standing:
    """The first of the listed standings that applies. A cluster is "far" if we do not hear of its room."""
    if view.state != "alive":
        return "left" if view.state == "left" else "down" if view.state == "dead" else "suspect"
    if _is_paused(view, now):
        return "paused"
    if not takes_our_jobs(view, now):
        return "closed"
    if not view.has_told_room:
        return "far"
    if view.used_quota:
        return "quota"
    if not (view.free.cpu and view.free.memory_mib):
        return "full"
    return "busy" if view.free.cpu < view.size.cpu or view.free.memory_mib < view.size.memory_mib else "idle"


def sharing(view: ClusterView, now: float) -> str:
    """Which ways jobs pass between us and that cluster, or why none do."""
    if view.caution:
        return view.caution
    if view.state == "left":
        return "none (it has left)"
    if view.pause:
        return view.pause.describe(now)
    ways = (f"send{_sending_note(view)}", view.send), ("accept", view.accept)
    return ", ".join(way for way, is_open in ways if is_open) or "not allowed"


def refusal(view: ClusterView, offer: Offer) -> str | None:
    """Why the user could not run the app there now in its default size, as far as we know."""
    return (view.refusals or {}).get(str(offer))


def peer_json(view: ClusterView, now: float) -> dict[str, object]:
    return {
        "cluster": str(view.cluster),
        "key": view.cluster.org.key,
        "state": view.state,
        "rtt_ms": None if view.rtt_ms is None else round(view.rtt_ms, 3),
        "group": view.group,
        "apps": sorted({offer.name for offer in view.apps}),
        "send": view.send,
        "accept": view.accept,
        "caution": view.caution or None,
        "version": view.version or None,
        "features": list(view.features),
        "takes_our_jobs": takes_our_jobs(view, now),
        "paused": view.pause and view.pause.describe(now),
        "standing": standing(view, now),
        "sharing": sharing(view, now),
        "used_quota": view.used_quota or None,
        "offers": [
            {
                "name": offer.name,
                "version": offer.version or None,
                "may_run": None if view.refusals is None else refusal(view, offer) is None,
                "reason": refusal(view, offer),
            }
            for offer in sorted(view.apps, key=str)
        ],
    }


def _sending_note(view: ClusterView) -> str:
    if view.shut:
        return " (it takes none)"
    if view.used_quota:
        return " (our quota is used up)"
    return " (if it takes ours)" if view.refusals is None else ""


def _is_paused(view: ClusterView, now: float) -> bool:
    return view.pause is not None and view.pause.starts_at <= now
