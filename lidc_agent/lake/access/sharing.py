"""Applies an owner's `lidc data share` to a dataset's access list. No I/O."""

from msgspec.structs import replace

from lidc_agent.errors import LidcError
from lidc_agent.lake.catalog import NotFound
from lidc_agent.lake.orgs import OrgLabels
from lidc_agent.matching.rules import expression
from lidc_agent.protocol.identity import Org, Principal, check_label
from lidc_agent.protocol.lake import MAX_READERS, Access, Change


def changed(access: Access, change: Change, labels: OrgLabels) -> Access:
    if change.private:
        access = replace(access, public=False, orgs=(), users=())
    orgs, users = dict.fromkeys(access.orgs), dict.fromkeys(access.users)
    for typed in map(str.strip, change.remove):
        # Compare labels, since the org may no longer be a partner.
        kept_orgs = {org: None for org in orgs if org.name.lower() != typed.lower()}
        kept_users = {user: None for user in users if str(user).lower() != typed.lower()}
        if (kept_orgs, kept_users) == (orgs, users):
            raise LidcError(f"it is not shared with {typed[:130]}; `lidc data ls` shows with whom it is")
        orgs, users = kept_orgs, kept_users
    for typed in map(str.strip, change.add):
        user, at, label = typed.rpartition("@")
        org = _partner(label, labels)
        if at:
            users[Principal(org, "user", check_label(user, "a user"))] = None
        else:
            orgs[org] = None
    if len(orgs) + len(users) > MAX_READERS:
        raise LidcError(
            f"a dataset may be shared with {MAX_READERS:,} orgs and users; share it with their orgs"
        )
    if change.require:
        expression(change.require, "--require")
    public = access.public if change.public is None else change.public
    require = access.require if change.require is None else change.require
    return Access(public, tuple(orgs), tuple(users), require, access.pinned)


def narrows(before: Access, after: Access) -> bool:
    """Whether a copy may now be with a reader, or at a cluster, where it should not be."""
    if after.require and after.require != before.require:
        return True
    if after.public:
        return False
    return before.public or not {*before.orgs, *before.users} <= {*after.orgs, *after.users}


def _partner(label: str, labels: OrgLabels) -> Org:
    try:
        return labels.find(label, partners_only=True)
    except NotFound as error:
        raise LidcError(f"{error} (a user is written NAME@{labels.ours.name})") from None
