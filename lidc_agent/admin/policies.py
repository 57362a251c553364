"""Reads the policies in a folder, whether or not its agent is running."""

from contextlib import closing
from functools import partial

from lidc_agent.admin.org_policy import OrgPolicyStore
from lidc_agent.folder.layout import Folder
from lidc_agent.folder.watched import Watched
from lidc_agent.host.clock import Host
from lidc_agent.matching.policy import PolicyFile, PolicySet
from lidc_agent.matching.policyfile import read_policy
from lidc_agent.overlay.view import View
from lidc_agent.protocol.identity import Org
from lidc_agent.protocol.terms import OrgPolicy


def policy_files(folder: Folder) -> Watched[PolicyFile]:
    return Watched(folder.policies, partial(read_policy, own=folder.keystore.identity("agent").principal.org))


def policy_set_of(own: Org, files: Watched[PolicyFile], org_policy: OrgPolicy | None) -> PolicySet:
    return PolicySet(own, {path.stem: file for path, file in files.files.items()}, org_policy)


def stored_policy_set(folder: Folder, host: Host, with_org_policy: bool = True) -> PolicySet:
    """Return the policies that an agent starting now would use. Raises if a file has a mistake."""
    files = policy_files(folder)
    me = folder.keystore.identity("agent").principal
    files.refresh(strict=True)
    with closing(folder.database()) as database:
        return policy_set_of(
            me.org, files, OrgPolicyStore(database, host).binding(me) if with_org_policy else None
        )


def conflicts(view: View, policy_set: PolicySet) -> dict[Org, str]:
    """Return a warning for each member that has the name of our org or of a partner, but another key."""
    real = {org.name.lower(): org for org in (*policy_set.partners, view.org)}
    return {
        org: f"an org that calls itself {org.name}, with the key {org.key}, was {view.standing_of(org)}. It is not "
        f"the {org.name} that we know, and gets nothing; to shut it out, run `lidc deny {org.name} --block --key KEY`"
        for org in view.members
        if org.name.lower() in real
        and org not in (*policy_set.partners, view.org)
        and org.key not in policy_set.blocked
    }
