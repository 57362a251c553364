"""`lidc allow` and `lidc deny`. They edit the files in policies/, and keep what the admin has written there."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomlkit

from lidc_agent.admin.membership import stored_view
from lidc_agent.admin.org_policy import OrgPolicyStore
from lidc_agent.admin.policies import policy_files, policy_set_of
from lidc_agent.errors import LidcError, UsageError, suggestion
from lidc_agent.folder.layout import Folder
from lidc_agent.folder.watched import toml_files
from lidc_agent.host.audit import Audit
from lidc_agent.host.clock import Host
from lidc_agent.matching.policy import ALL, Policy
from lidc_agent.matching.policyfile import read_policy
from lidc_agent.overlay.view import View
from lidc_agent.protocol.identity import Org, Principal, check_label
from lidc_agent.protocol.terms import ANY_APP
from lidc_agent.tomlfile import TomlFile

_NEW = """\
# Terms with {org}. Edits take effect within two seconds; `lidc policy check` finds mistakes.
# Our jobs go there only if there is a [send] table; theirs run here only if there is an [accept] table.
key = "{key}"
"""


class UnknownOrg(LidcError):
    """No member of the overlay has that name, as far as this agent has heard."""


@dataclass(frozen=True)
class Allowance:
    """The directions and limits that `lidc allow` was asked for."""

    send: bool = True
    accept: bool = True
    apps: tuple[str, ...] | None = None
    cpu: int | None = None
    added_apps: tuple[str, ...] = ()
    # Whether our jobs go there stays as it is, unless the org is new.
    keeps_send: bool = False


def policy_path(folder: Folder, org: str) -> Path:
    return folder.policies / f"{check_label(org, 'an org')}.toml"


def _own(folder: Folder) -> Org:
    return folder.keystore.identity("agent").principal.org


def _set_aside(path: Path) -> Path:
    return path.with_name(f"{path.name}.denied")


def _pinned_key(folder: Folder, name: str) -> str | None:
    path = policy_path(folder, name)
    for candidate in (path, _set_aside(path)):
        if candidate.exists():
            return org.key if (org := read_policy(candidate, _own(folder)).org) else None
    return None


def find_org(folder: Folder, view: View, name: str, key: str | None) -> Org:
    """Find an org by name. If two keys have that name, the admin must give the key."""
    if name.lower() == view.org.name.lower() and key in (None, view.org.key):
        raise LidcError(
            f"{view.org.name} is our own org; to limit its users, write {view.org.name}.toml in policies/"
        )
    named = [org for org in view.members if org.name.lower() == name.lower()]
    if not named:
        others = sorted({org.name for org in view.members} - {view.org.name})
        known = (
            f"the members are {', '.join(others[:50])}"
            if others
            else "use `lidc invite` or `lidc join` first"
        )
        raise UnknownOrg(f"no org named {name!r} has joined this overlay; {known}.{suggestion(name, others)}")
    pinned = None if key else _pinned_key(folder, named[0].name)
    matching = [org for org in named if (key or pinned) in (None, org.key)]
    if len(matching) == 1:
        return matching[0]
    listed = "; ".join(f"{org.key}, {view.standing_of(org)}" for org in named)
    if matching:
        raise LidcError(
            f"{len(named)} orgs call themselves {name}: {listed}. Ask its admin which, and give --key"
        )
    expected = f"the key that you gave is {key}" if key else f"its policy pins {pinned}"
    raise LidcError(
        f"{name} in this overlay has the key {listed}, but {expected}; ask its admin, and give --key"
    )


def allow(folder: Folder, org: Org, allowance: Allowance) -> Path | None:
    """Open the given directions, keeping or restoring their rules. Return where a closed one's rules were saved."""
    path = policy_path(folder, org.name)
    kept_in = None
    _check_ours(path)
    before = path.with_name(f"{path.name}.before")
    closed = tomlkit.parse(TomlFile(before).text if before.exists() else "")
    source = next((found for found in (path, _set_aside(path)) if found.exists()), None)
    if source:
        read_policy(source, _own(folder))
    text = TomlFile(source).text if source else _NEW.format(org=org.name, key=org.key)
    document = tomlkit.parse(text)
    document["key"] = org.key
    send = "send" in document if source and allowance.keeps_send else allowance.send
    for table, wanted in (("send", send), ("accept", allowance.accept)):
        if wanted and table not in document:
            document.add(tomlkit.nl()).add(table, closed.get(table, tomlkit.table()))
        elif not wanted and table in document:
            kept_in = before if document.pop(table) else None
            if kept_in or table in closed:  # Otherwise rules that have since been deleted would come back.
                folder.storage.write(before, text.encode(), 0o644)
    accept: Any = document.get("accept")
    if allowance.apps is not None:
        accept["apps"] = list(allowance.apps)
    if allowance.added_apps:
        listed = accept.get("apps", _apps_for_all(folder) if accept.get("inherit", True) else [ANY_APP])
        accept["apps"] = list(dict.fromkeys([*listed, *allowance.added_apps]))
    if allowance.cpu is not None:
        accept.setdefault("quota", tomlkit.inline_table())["cpu"] = allowance.cpu
    folder.policies.mkdir(exist_ok=True)
    folder.storage.write(path, document.as_string().encode(), 0o644)
    if source == _set_aside(path):
        source.unlink()
    set_blocked(folder, org, False)
    return kept_in


def _apps_for_all(folder: Folder) -> list[str]:
    """What an org's own file inherits if it has no `apps`."""
    for path in toml_files(folder.policies):
        accept = read_policy(path, _own(folder)).accept if path.stem.lower() == ALL else None
        if accept and accept.gate.apps is not None:
            return list(accept.gate.apps)
    return [ANY_APP]


def set_blocked(folder: Folder, org: Org, blocked: bool) -> None:
    path = next(
        (p for p in toml_files(folder.policies) if p.stem.lower() == ALL), folder.policies / f"{ALL}.toml"
    )
    keys = read_policy(path, _own(folder)).blocked if path.exists() else ()
    if (org.key in keys) != blocked:
        _check_ours(path)
        document: Any = tomlkit.parse(TomlFile(path).text if path.exists() else "")
        if blocked:
            document.setdefault("blocked", tomlkit.array().multiline(True)).add_line(
                org.key, comment=org.name
            )
        for index in reversed([index for index, key in enumerate(keys) if key == org.key]):
            del document["blocked"][index]
        folder.storage.write(path, document.as_string().encode(), 0o644)


def _check_ours(path: Path) -> None:
    if path.is_symlink():
        raise LidcError(
            f"{path} is a link, so it is kept elsewhere, such as in Helm's values; change it there"
        )


def deny(folder: Folder, name: str) -> Path | None:
    """Return where the org's policy was set aside, or None if it had none."""
    check_label(name, "an org")
    if name.lower() == _own(folder).name.lower():
        raise LidcError(f"{name} is our own org; to limit its users, write {policy_path(folder, name)}")
    aside = None
    for path in toml_files(folder.policies):
        if path.stem.lower() == name.lower():
            _check_ours(path)
            aside = path.replace(_set_aside(path.with_suffix(".toml")))
            folder.storage.sync(folder.policies)
    return aside


def set_barred(folder: Folder, name: str, barred: bool, by: str, host: Host) -> str:
    """Bar `USER@ORG` or lift that, or deny a whole org. Returns a sentence that says what was done."""
    user, at, org = name.strip().rpartition("@")
    if at:
        return _set_user_barred(
            folder, check_label(user, "a user"), check_label(org, "an org"), barred, by, host
        )
    if not barred:
        raise UsageError("only a user can be allowed here; for an org, run `lidc allow` and check its key")
    if deny_org(folder, org, by, host) is None:
        return f"{org} was not allowed before, so nothing has changed."
    return f"No new job goes to {org}, or comes from it."


def deny_org(folder: Folder, name: str, by: str, host: Host) -> Path | None:
    """Like `deny`, with an audit entry. Raises if the org is unknown, or if our jobs still go there."""
    if aside := deny(folder, name):
        audit(folder, host, "denied", name, by)
    members = [org for org in stored_view(folder, host).members if org.name.lower() == name.lower()]
    for member in members:
        still, publisher = in_force(folder, member, host)
        if still.send:
            raise LidcError(
                f"no job of {name} is accepted here now, but ours still go there; deny it at {publisher}"
            )
    if not (aside or members):
        known = ", ".join(path.stem for path in toml_files(folder.policies)) or "none"
        raise LidcError(f"there is no org named {name!r}; the orgs that are allowed are: {known}")
    return aside


def in_force(folder: Folder, org: Org, host: Host) -> tuple[Policy, Principal | None]:
    """Return the policies in force, and the agent that published them if it is not this one."""
    files, me = policy_files(folder), folder.keystore.identity("agent").principal
    files.refresh()
    with closing(folder.database()) as database:
        store = OrgPolicyStore(database, host)
        org_policy, held = store.binding(me), store.held
    return policy_set_of(me.org, files, org_policy)(org), held.publisher if held and org_policy else None


def _set_user_barred(folder: Folder, user: str, org: str, barred: bool, by: str, host: Host) -> str:
    """The name is kept outside [accept], so that it holds when that table is closed and opened again."""
    own = _own(folder)
    in_force = (path for path in toml_files(folder.policies) if path.stem.lower() == org.lower())
    denied = (
        path for path in folder.policies.glob("*.denied") if path.name.lower() == f"{org.lower()}.toml.denied"
    )
    path = next(in_force, None) or next(denied, None)
    if path is None and org.lower() != own.name.lower():
        allowed = [found.stem for found in toml_files(folder.policies) if found.stem.lower() != ALL]
        raise LidcError(
            f"no org named {org!r} is allowed here, so none of its users is.{suggestion(org, allowed)}"
        )
    path = path or policy_path(folder, own.name)
    listed = read_policy(path, own).barred_users if path.exists() else ()
    others = [other for other in listed if other.lower() != user.lower()]
    if barred == (len(others) < len(listed)):
        return f"{user}@{org} was {'already' if barred else 'not'} barred, so nothing has changed."
    _check_ours(path)
    document = tomlkit.parse(TomlFile(path).text if path.exists() else "")
    if barred or others:
        document["barred_users"] = [*others, user] if barred else others
    else:
        del document["barred_users"]
    folder.policies.mkdir(exist_ok=True)
    folder.storage.write(path, document.as_string().encode(), 0o644)
    audit(folder, host, "denied" if barred else "allowed", f"{user}@{org}", by)
    return f"{user}@{org} {'can start no job here' if barred else 'is no longer barred'}."


def audit(folder: Folder, host: Host, event: str, subject: str, by: str) -> None:
    with closing(folder.database()) as database:
        Audit(database, host).record(event, subject, f"by {by}")
