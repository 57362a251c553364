"""`lidc policy check`: finds what in the policies matches no attribute, app, group or backend."""

from collections.abc import Iterator
from pathlib import Path

from lidc_agent.apps.definition import read_app
from lidc_agent.errors import suggestion
from lidc_agent.folder.layout import Folder
from lidc_agent.folder.profile import base_profile
from lidc_agent.folder.watched import Watched
from lidc_agent.matching.policy import PolicyFile
from lidc_agent.matching.policyfile import expressions
from lidc_agent.matching.vocabulary import Vocabulary, find_mistakes, vocabulary
from lidc_agent.protocol.partitions import NO_BOOKING
from lidc_agent.protocol.terms import ANY_APP
from lidc_agent.tomlfile import TomlFile


def attribute_mistakes(path: Path, own: Vocabulary, anywhere: Vocabulary) -> Iterator[str]:
    file = TomlFile(path)
    for text, place in expressions(file):
        if place[0] == "send":
            found = find_mistakes(text, "MY", anywhere, None, "no cluster declares")
        else:
            found = find_mistakes(text, "TARGET", own, None, "this cluster does not declare")
        yield from (str(file.error(mistake.rstrip("."), *place)) for mistake in found)


def unknown_names(folder: Folder, files: dict[Path, PolicyFile]) -> Iterator[str]:
    """A misspelt name shuts users out with no other sign."""
    apps = Watched(folder.apps, read_app)
    apps.refresh()
    offered = [app.offer.name for app in apps.files.values() if app]
    groups = [group for file in files.values() for group in file.groups]
    for path, file in files.items():
        for name in (file.accept.gate.apps if file.accept else None) or ():
            if name != ANY_APP and name.lower() not in map(str.lower, offered):
                yield f"{path} names the app {name}, which is not in apps/.{suggestion(name, offered)}"
        for name in (file.send.groups if file.send else None) or ():
            if name.lower() not in map(str.lower, groups):
                yield f"{path} names the group {name}, which is under no [groups] here.{suggestion(name, groups)}"


def unused_bookings(folder: Folder, files: dict[Path, PolicyFile]) -> Iterator[str]:
    """Otherwise the admin believes that a partner is confined, while it has the whole cluster."""
    backend = folder.settings.backend
    for path, file in files.items():
        booking = file.accept.booking if file.accept else NO_BOOKING
        is_set = {
            "slurm": booking.partitions or booking.account or booking.qos,
            "kubernetes": booking.priority_class or booking.node_selector,
        }
        for table in (table for table in is_set if is_set[table] and table != backend):
            yield f"[accept.{table}] in {path} has no effect, since this cluster's backend is {backend}"


def own_vocabulary(folder: Folder, files: list[PolicyFile]) -> Vocabulary:
    shown = [show.attributes for file in files if file.accept for show in file.accept.show]
    return vocabulary([base_profile(folder).attributes, *shown])
