"""`lidc info` and `lidc peers`: the overlay as this agent sees it."""

import time

import click

from lidc_agent.cli.connect import chosen_folder, in_session
from lidc_agent.cli.output import dir_option, json_option, show_json, show_table, tell
from lidc_agent.client.peers import is_up, peer_json, sharing
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.overview import OVERVIEW, ClusterView, Overview
from lidc_agent.trust.chain import format_time


def overview() -> Overview:
    found = in_session(lambda session: session.call(OVERVIEW, Nothing()))
    for problem in (*found.problems, *found.warnings):
        tell(f"warning: {problem}")
    return found


@click.command()
@json_option
@dir_option
def info(as_json: bool) -> None:
    """Show who and where this agent is. It need not be running."""
    from lidc_agent.folder.profile import addresses_of

    folder = chosen_folder()
    is_agent = not folder.settings.agents
    me = folder.keystore.identity("agent" if is_agent else "user")
    facts: dict[str, object] = {
        "cluster": str(me.principal) if is_agent else None,
        "user": str(folder.keystore.identity("user").principal) if folder.keystore.has("user") else None,
        "key": me.principal.org.key,
        "addresses": list(addresses_of(folder) if is_agent else folder.agents),
        "socket": str(folder.socket) if is_agent else None,
        "http": folder.http_url if is_agent else None,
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
    seen = overview()
    others = sorted((c for c in seen.clusters if c.cluster != seen.agent), key=lambda c: str(c.cluster))
    if as_json:
        show_json([peer_json(cluster, time.time()) for cluster in others])
    elif others:
        show_table(
            [
                ("CLUSTER", "STATE", "RTT", "GROUP", "VERSION", "FEATURES", "FREE CPUS", "JOBS", "APPS"),
                *map(_peer_row, others),
            ]
        )
    else:
        tell("This agent has no peers yet; use `lidc invite` or `lidc join TOKEN`.")


def _peer_row(view: ClusterView) -> tuple[object, ...]:
    up = is_up(view)
    return (
        view.cluster,
        view.state,
        f"{'~' if view.estimated else ''}{view.rtt_ms:.1f} ms" if up and view.rtt_ms is not None else None,
        view.group,
        view.version or None,
        ",".join(view.features) or None,
        f"{view.free.cpu} of {view.size.cpu}" if up and view.size.cpu else None,
        sharing(view, time.time()),
        ", ".join(map(str, view.apps)) or None,
    )
