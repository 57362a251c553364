"""`lidc apps add`: gets an app's definition from a peer or from the package, checks it, and puts it in apps/."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lidc_agent.admin.shipped_apps import ShippedApps
from lidc_agent.apps.catalog import select, shipped
from lidc_agent.apps.definition import App, parse_app, read_app
from lidc_agent.client.session import Session
from lidc_agent.errors import LidcError, suggestion
from lidc_agent.folder.layout import Folder
from lidc_agent.folder.watched import toml_files
from lidc_agent.protocol.admin import DEFINE, OfApp
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.offer import Offer
from lidc_agent.protocol.overview import Overview
from lidc_agent.protocol.request import app_request
from lidc_agent.tomlfile import TomlFile
from lidc_agent.trust.keys import Untrusted


@dataclass(frozen=True)
class Copy:
    """An app's definition that is about to be added, with where it came from."""

    app: App
    text: str
    source: str


def offered(seen: Overview, name: str, source: str | None) -> tuple[Principal, Offer] | None:
    """The peer to copy from. Unless one is named, only partners count, and they must agree."""
    wanted = app_request(name)
    found = [
        (view.cluster, offers[0])
        for view in seen.clusters
        if view.cluster != seen.agent and view.state in ("alive", "suspect")
        if not view.caution
        if (source in (str(view.cluster), view.cluster.org.name) if source else view.send or view.accept)
        if (offers := select(view.apps, wanted.app, wanted.version))
    ]
    if len({offer.digest for _, offer in found}) > 1:
        listed = ", ".join(f"{cluster} ({offer})" for cluster, offer in found[:20])
        raise LidcError(f"these define {name} differently: {listed}; choose one with --from")
    if source and not found:
        raise LidcError(f"no running cluster {source} offers {name}; `lidc apps` lists who offers what")
    return found[0] if found else None


async def from_peer(session: Session, peer: Principal, offer: Offer) -> Copy:
    text = (await session.call_peer(peer, DEFINE, OfApp(offer.digest))).text
    try:
        app = parse_app(text)
    except LidcError as error:
        raise LidcError(f"{offer} of {peer} cannot be used here: {error}") from None
    if app.offer.digest != offer.digest:
        raise Untrusted(f"what {peer} sent is not the {offer} that it announces")
    # Write the file afresh from its parsed form, so that we show and keep only what the digest covers.
    return Copy(app, app.definition(), str(peer))


def from_package(name: str) -> Copy:
    paths = {path.stem.lower(): path for path in shipped()}
    if name.lower() not in paths:
        known = [path.stem for path in paths.values()]
        raise LidcError(
            f"no partner offers {name}, and the shipped apps are {', '.join(known)}; "
            f"to copy from another member, give --from.{suggestion(name, known)}"
        )
    path = paths[name.lower()]
    return Copy(read_app(path), path.read_text(encoding="utf-8"), "the package")


def outdated_copy(folder: Folder, name: str) -> tuple[Path, Copy] | None:
    """Find a file with an earlier release's definition of a shipped app. Return it with its updated text."""
    for path in toml_files(folder.apps):
        with suppress(LidcError):
            if text := ShippedApps(folder).updated_text(TomlFile(path)):
                app = parse_app(text)
                if name.lower() in (app.offer.name.lower(), str(app.offer).lower()):
                    return path, Copy(app, text, "the package")
    return None


def place_for(folder: Folder, app: App) -> Path | None:
    """Choose the new app's file. Return None if this cluster already has the identical app."""
    path = folder.apps / f"{app.offer}.toml"
    for other in toml_files(folder.apps):
        try:
            offer = read_app(other).offer
        except LidcError:
            continue
        if offer.digest == app.offer.digest:
            return None
        if str(offer).lower() == str(app.offer).lower():
            path = other
    if path.exists():
        raise LidcError(
            f"{path} defines {app.offer} differently; move it away first, and keep its [site] table"
        )
    return path
