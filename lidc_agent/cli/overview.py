"""`lidc info`, `lidc peers` and `lidc apps`: the overlay as this agent sees it."""

import click

from lidc_agent.cli.connect import chosen_folder, in_session
from lidc_agent.cli.output import dir_option, json_option, show_json, show_table, tell
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.jobs import OVERVIEW, ClusterView, Overview
from lidc_agent.protocol.offer import Offer
from lidc_agent.trust.chain import format_time


def _overview() -> Overview:
    found = in_session(lambda session: session.call(OVERVIEW, Nothing()))
    for problem in found.problems:
        tell(f"warning: {problem}")
    return found


@click.command()
@json_option
@dir_option
def info(as_json: bool) -> None:
    """Show who and where this agent is. It need not be running."""
    from lidc_agent.agent.profile import addresses_of

    folder = chosen_folder()
    settings, is_agent = folder.settings, folder.keystore.has("agent")
    me = folder.keystore.identity("agent" if is_agent else "user")
    facts: dict[str, object] = {
        "cluster": str(me.principal) if is_agent else None,
        "user": str(folder.keystore.identity("user").principal) if folder.keystore.has("user") else None,
        "key": me.principal.org.key,
        "addresses": list(addresses_of(settings) if is_agent else settings.agents),
        "socket": str(folder.socket) if is_agent else None,
        "dir": str(folder.root),
        "running": folder.agent_is_running() if is_agent else None,
        "expires": format_time(me.not_after),
    }
    if as_json:
        show_json(facts)
    else:
        show_table([(key, _words(value)) for key, value in facts.items() if value is not None])


def _words(value: object) -> object:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return ", ".join(value) or None if isinstance(value, list) else value


@click.command()
@json_option
@dir_option
def peers(as_json: bool) -> None:
    """List the other clusters. JOBS says whether we send jobs there, and accept theirs."""
    seen = _overview()
    others = sorted((c for c in seen.clusters if c.cluster != seen.agent), key=lambda c: str(c.cluster))
    if as_json:
        show_json([_peer_json(cluster) for cluster in others])
    elif others:
        show_table([("CLUSTER", "STATE", "RTT", "FREE CPUS", "JOBS", "APPS"), *map(_peer_row, others)])
    else:
        tell("This agent has no peers yet; use `lidc invite` or `lidc join TOKEN`.")


def _peer_json(view: ClusterView) -> dict[str, object]:
    return {
        "cluster": str(view.cluster),
        "key": view.cluster.org.key,
        "state": view.state,
        "rtt_ms": None if view.rtt_ms is None else round(view.rtt_ms, 3),
        "group": None,
        "apps": sorted({offer.name for offer in view.apps}),
        "send": view.send,
        "accept": view.accept,
    }


def _peer_row(view: ClusterView) -> tuple[object, ...]:
    up = view.state in ("alive", "suspect")
    return (
        view.cluster,
        view.state,
        f"{view.rtt_ms:.1f} ms" if up and view.rtt_ms is not None else None,
        f"{view.free.cpu} of {view.size.cpu}" if up else None,
        ", ".join(["send"] * view.send + ["accept"] * view.accept) or "not allowed",
        ", ".join(map(str, view.apps)) or None,
    )


@click.command()
@json_option
@dir_option
def apps(as_json: bool) -> None:
    """List the apps on offer, with their parameters and the clusters that have them."""
    offered: dict[tuple[str, bytes], tuple[Offer, list[ClusterView]]] = {}
    for cluster in _overview().clusters:
        for offer in cluster.apps if cluster.state != "left" else ():
            offered.setdefault((str(offer).lower(), offer.digest), (offer, []))[1].append(cluster)
    found = [offered[key] for key in sorted(offered)]
    if as_json:
        show_json([_app_json(offer, clusters) for offer, clusters in found])
    elif found:
        rows = [(offer, _usage(offer), ", ".join(map(_where, clusters))) for offer, clusters in found]
        show_table([("APP", "PARAMETERS", "CLUSTERS"), *rows])
    else:
        tell("No cluster offers an app yet; an admin adds one as a file in the agent's apps/ folder.")


def _app_json(offer: Offer, clusters: list[ClusterView]) -> dict[str, object]:
    return {
        "name": offer.name,
        "version": offer.version or None,
        "description": offer.description,
        "params": {
            name: {
                "type": param.type,
                "optional": param.optional,
                "default": param.default,
                "help": param.help,
            }
            for name, param in offer.params.items()
        },
        "clusters": [str(view.cluster) for view in clusters],
    }


def _usage(offer: Offer) -> str | None:
    words = [
        f"[{name}={param.type.upper()}]"
        if param.optional or param.default is not None
        else f"{name}={param.type.upper()}"
        for name, param in offer.params.items()
    ]
    return " ".join(words) or None


def _where(view: ClusterView) -> str:
    return f"{view.cluster}{' (dead)' if view.state == 'dead' else '' if view.send else ' (not allowed)'}"
