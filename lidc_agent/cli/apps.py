"""`lidc apps` and `lidc apps add`."""

import sys
from pathlib import Path
from textwrap import shorten

import click

from lidc_agent.cli.connect import chosen_folder, in_session, reload_agent
from lidc_agent.cli.output import dir_option, json_option, show, show_json, show_table, tell
from lidc_agent.cli.overview import overview
from lidc_agent.client.apps import offered
from lidc_agent.client.peers import refusal
from lidc_agent.errors import LidcError
from lidc_agent.protocol.offer import Offer
from lidc_agent.protocol.overview import ClusterView


@click.group(invoke_without_command=True)
@json_option
@dir_option
def apps(as_json: bool) -> None:
    """List the apps on offer, with their parameters and the clusters that have them."""
    if click.get_current_context().invoked_subcommand:
        return
    found = offered(overview())
    if as_json:
        show_json([_app_json(offer, clusters) for offer, clusters in found])
    elif found:
        rows = [
            (
                offer,
                _usage(offer),
                ", ".join(_where(view, offer) for view in clusters),
                shorten(offer.description, 80) or None,
            )
            for offer, clusters in found
        ]
        show_table([("APP", "PARAMETERS", "CLUSTERS", "DESCRIPTION"), *rows])
    else:
        tell("No cluster offers an app yet; an admin adds one with `lidc apps add`.")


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
                "choices": list(param.choices),
            }
            for name, param in offer.params.items()
        },
        "one_of": [list(group) for group in offer.one_of],
        "clusters": [str(view.cluster) for view in clusters],
    }


def _usage(offer: Offer) -> str | None:
    typed = {name: f"{name}={param.type.upper()}" for name, param in offer.params.items()}
    words = []
    for name, param in offer.params.items():
        group = next((group for group in offer.one_of if name in group), None)
        if group is None:
            words.append(f"[{typed[name]}]" if param.optional or param.default is not None else typed[name])
        elif name == group[0]:
            words.append("|".join(typed.get(member, member) for member in group))
    return " ".join(words) or None


def _where(view: ClusterView, offer: Offer) -> str:
    if view.state == "dead":
        return f"{view.cluster} (dead)"
    if view.shut:
        return f"{view.cluster} (takes none of our jobs)"
    if not view.send:
        return f"{view.cluster} (not allowed)"
    return f"{view.cluster} (would refuse it)" if refusal(view, offer) else str(view.cluster)


@apps.command()
@click.argument("app")
@click.option(
    "--from", "source", metavar="ORG[/CLUSTER]", help="Default: a partner that has it, else the package."
)
@click.option("-y", "--yes", is_flag=True, help="Add it without asking.")
@dir_option
def add(app: str, source: str | None, yes: bool) -> None:
    """Show a peer's or a shipped definition of APP, and offer the same app here."""
    from lidc_agent.admin import app_import
    from lidc_agent.admin.shipped_apps import ShippedApps
    from lidc_agent.folder.backend import make_backend

    folder = chosen_folder()
    folder.require_agent()
    path: Path | None
    if not source and (outdated := app_import.outdated_copy(folder, app)):
        path, copy = outdated
    else:
        found = app_import.offered(overview(), app, source) if source or folder.agent_is_running() else None
        copy = (
            in_session(lambda session: app_import.from_peer(session, *found), "agent")
            if found
            else app_import.from_package(app)
        )
        path = app_import.place_for(folder, copy.app)
    offer = copy.app.offer
    if path is None:
        tell(f"This cluster already has the same {offer} as {copy.source}.")
        return
    obstacle = make_backend(folder).why_not(copy.app)
    if obstacle and offer.user_code:
        raise LidcError(f"{offer} cannot be enabled here: {obstacle}")
    tell(f"{offer}, from {copy.source}:")
    for line in copy.text.removesuffix("\n").split("\n"):
        show(line)
    if not yes and not sys.stdin.isatty():
        raise LidcError(
            "nothing was added; read the command above, which this cluster would run, and then give --yes"
        )
    if not yes and not click.confirm("This cluster would run that command. Add it?", err=True):
        raise LidcError("nothing was added")
    ShippedApps(folder).remember(offer.name)
    folder.storage.write(path, copy.text.encode(), 0o644)
    reload_agent(folder)
    tell(f"Added {path}." + (f" It is not offered yet: {obstacle}." if obstacle else ""))
    if offer.user_code:
        tell(f"Another org may use it only if its policy names it: `lidc allow ORG --add-app {offer.name}`.")
