"""Reads the policies in a folder, whether or not its agent is running."""

from contextlib import closing
from functools import partial

from lidc_agent.admin.org_policy import Charters
from lidc_agent.folder.layout import Folder
from lidc_agent.folder.watched import Watched
from lidc_agent.host.clock import Host
from lidc_agent.matching.policy import Book, Written
from lidc_agent.matching.policyfile import read_policy
from lidc_agent.overlay.view import View
from lidc_agent.protocol.identity import Org
from lidc_agent.protocol.terms import OrgPolicy


def policy_files(folder: Folder) -> Watched[Written]:
    return Watched(folder.policies, partial(read_policy, own=folder.keystore.identity("agent").principal.org))


def book_of(own: Org, files: Watched[Written], charter: OrgPolicy | None) -> Book:
    return Book(own, {path.stem: file for path, file in files.files.items()}, charter)


def stored_book(folder: Folder, host: Host, chartered: bool = True) -> Book:
    """Return the policies that an agent starting now would use. Raises if a file has a mistake."""
    files, me = policy_files(folder), folder.keystore.identity("agent").principal
    files.refresh(strict=True)
    with closing(folder.database()) as database:
        return book_of(me.org, files, Charters(database, host).binding(me) if chartered else None)


def conflicts(view: View, book: Book) -> dict[Org, str]:
    """Return a warning for each member that has the name of our org or of a partner, but another key."""
    real = {org.name.lower(): org for org in (*book.partners, view.org)}
    return {
        org: f"an org that calls itself {org.name}, with the key {org.key}, was {view.standing_of(org)}. It is not "
        f"the {org.name} that we know, and gets nothing; to shut it out, run `lidc deny {org.name} --block --key KEY`"
        for org in view.members
        if org.name.lower() in real and org not in (*book.partners, view.org) and org.key not in book.blocked
    }
