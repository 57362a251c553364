"""Reading a file of policies/. docs/policies.md explains its keys."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from lidc_agent.errors import LidcError, UsageError
from lidc_agent.matching.ads import CLUSTER_RESERVED, check_not_built_in
from lidc_agent.matching.hours import read_windows
from lidc_agent.matching.policy import ALL, Accept, PolicyFile, Show
from lidc_agent.matching.rules import expression
from lidc_agent.protocol.codec import Count, Text
from lidc_agent.protocol.gossip import Attributes
from lidc_agent.protocol.identity import Org, check_label
from lidc_agent.protocol.partitions import Booking
from lidc_agent.protocol.terms import MAX_RULES, MAX_SHOWS, Gate, Names, Quota, Rule
from lidc_agent.tomlfile import Key, TomlFile
from lidc_agent.units import parse_duration, parse_mib

MAX_GROUPS = 256
MAX_SHOWN_ATTRIBUTES = 32
_CAPS = {
    "cpus": "cpu",
    "gpus": "gpu",
    "memory": "memory_mib",
    "disk": "disk_mib",
    "maxruntime": "max_runtime_s",
}
# An empty name is refused. It would give the partner our own account, partition or priority.
_SlurmName = Annotated[str, Meta(min_length=1, max_length=200)]


class _Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class _Rule(_Table, frozen=True):
    expr: str | None = None
    hours: Text | Annotated[tuple[Text, ...], Meta(min_length=1, max_length=32)] | None = None
    name: Text = ""
    when: str | None = None
    message: Text = ""
    private: bool = False


class _Send(_Table, frozen=True):
    require: Annotated[tuple[_Rule, ...], Meta(max_length=MAX_RULES)] = ()
    apps: Names | None = None
    users: Names | None = None
    groups: Names | None = None
    inherit: bool = True


class _Quota(_Table, frozen=True):
    cpu: Count | None = None
    mem: str | int | None = None
    gpu: Count | None = None
    jobs: Count | None = None
    cpu_hours: Annotated[float, Meta(ge=0, le=1e12)] | None = None
    per: str | int | None = None
    storage: str | int | None = None


class _Slurm(_Table, frozen=True):
    account: _SlurmName = ""
    partition: Annotated[str, Meta(min_length=1, max_length=1000)] = ""
    qos: _SlurmName = ""


class _Kubernetes(_Table, frozen=True):
    priority_class: Annotated[str, Meta(min_length=1, max_length=253)] = ""
    node_selector: Annotated[dict[str, str], Meta(max_length=32)] = {}


class _Accept(_Send, frozen=True):
    slurm: _Slurm = _Slurm()
    kubernetes: _Kubernetes = _Kubernetes()
    quota: _Quota = _Quota()
    user_quota: _Quota = _Quota()
    share: Annotated[float, Meta(ge=0.001, le=1e6)] | None = None
    rank: str | None = None
    show: (
        dict[str, Any] | Annotated[tuple[dict[str, Any], ...], Meta(min_length=1, max_length=MAX_SHOWS)]
    ) = {}


class _File(_Table, frozen=True):
    key: str | None = None
    send: _Send | None = None
    accept: _Accept | None = None
    groups: Annotated[dict[str, Any], Meta(max_length=MAX_GROUPS)] = {}
    blocked: tuple[str, ...] = ()
    barred_users: Names = ()


def read_policy(path: Path, own: Org | None) -> PolicyFile:
    """The file's name is the org's. `own` is None for a file that belongs to no agent."""
    file = TomlFile(path)
    written = file.convert(_File)
    name = path.name.removesuffix(".denied")[: -len(".toml")]
    org = _org(file, written, name, own)
    if written.groups and (org is None or own not in (None, org)):
        raise file.error(f"our users' groups belong in {own.name if own else 'our own org'}.toml", "groups")
    if written.blocked and org:
        raise file.error(f"blocked orgs belong in {ALL}.toml", "blocked")
    blocked = []
    for index, key in enumerate(written.blocked):
        with file.at("blocked", index):
            blocked.append(read_fingerprint(key))
            if own and own.key == blocked[-1]:
                raise LidcError("that is our own org's key")
    groups = {}
    for group in written.groups:
        users = file.convert(Names, "groups", group)
        with file.at("groups", group):
            groups[check_label(group, "a group")] = _users(users, org)
    with file.at("barred_users"):
        if written.barred_users and org is None:
            raise LidcError("a user is barred in the file of their own org; `lidc deny USER@ORG` does that")
        barred_users = _users(written.barred_users, org)
    tables = {"send": written.send, "accept": written.accept}
    return PolicyFile(
        org,
        _gate(file, "send", written.send, own) if written.send else None,
        _accept(file, written.accept, org) if written.accept else None,
        tuple(key for key, table in tables.items() if table and not table.inherit),
        groups,
        tuple(blocked),
        barred_users,
    )


def read_fingerprint(text: str) -> str:
    digits = text.strip().lower().removeprefix("sha256:")
    if not re.fullmatch("[0-9a-f]{64}", digits):
        raise UsageError(
            "not an org's key: that is `sha256:` and 64 hex digits, as its `lidc info` prints it"
        )
    return f"sha256:{digits}"


def read_attribute(name: str, value: object) -> Attributes:
    check_not_built_in([name], CLUSTER_RESERVED)
    try:
        attribute: Attributes = msgspec.convert({name: value}, Attributes)
    except msgspec.ValidationError:
        raise LidcError(
            "an attribute has a name of letters, digits and '_', and is a string, a number, "
            "a boolean or a list of those"
        ) from None
    return attribute


def expressions(file: TomlFile) -> Iterator[tuple[str, tuple[Key, ...]]]:
    """Each expression of a file that has no mistakes, with its place."""
    for table in ("send", "accept"):
        for index, rule in enumerate(file.data.get(table, {}).get("require", ())):
            yield from (
                (rule[key], (table, "require", index, key)) for key in ("when", "expr") if key in rule
            )
    if rank := file.data.get("accept", {}).get("rank"):
        yield rank, ("accept", "rank")


def _org(file: TomlFile, written: _File, name: str, own: Org | None) -> Org | None:
    if name.lower() == ALL:
        if written.key is not None:
            raise file.error("this file is for every org, so it has no key", "key")
        return None
    with file.at():
        check_label(name, "an org")
    ours = own if own and own.name.lower() == name.lower() else None
    if written.key is None:
        if ours:
            return ours
        raise file.error(
            f"the key 'key' is missing; `lidc allow {name}` writes it. Rules for every org go in {ALL}.toml"
        )
    with file.at("key"):
        key = read_fingerprint(written.key)
        if ours and ours.key != key:
            raise LidcError(f"{name} is our own org, and this is not its key; leave `key` out")
    return ours or Org(name, key)


def _users(names: tuple[str, ...], org: Org | None) -> tuple[str, ...]:
    """`ada@uni-a` is how users are shown, so it is taken too."""
    found = []
    for name in names:
        user, at, of = name.strip().partition("@")
        if at and not (org and of.lower() == org.name.lower()):
            raise LidcError(
                f"{name[:80]!r}: write a user's name alone"
                + (f"; here they are all of {org.name}" if org else "")
            )
        found.append(check_label(user, "a user"))
    return tuple(found)


def _gate(file: TomlFile, table: str, written: _Send, org: Org | None) -> Gate:
    rules = []
    for index, rule in enumerate(written.require):
        at = table, "require", index
        if (rule.expr is None) == (rule.hours is None):
            raise file.error("a rule has either `expr` or `hours`", *at)
        hours = (rule.hours,) if isinstance(rule.hours, str) else rule.hours or ()
        with file.at(*at, "hours"):
            read_windows(hours)
        for key, text in (("expr", rule.expr), ("when", rule.when)):
            _check_expression(file, text, *at, key)
        rules.append(Rule(rule.expr or "", hours, rule.name, rule.when or "", rule.message, rule.private))
    with file.at(table, "users"):
        users = written.users and _users(written.users, org)
    with file.at(table, "groups"):
        groups = written.groups and tuple(check_label(group.strip(), "a group") for group in written.groups)
    return Gate(written.apps and tuple(map(str.strip, written.apps)), users, groups, tuple(rules))


def _accept(file: TomlFile, written: _Accept, org: Org | None) -> Accept:
    _check_expression(file, written.rank, "accept", "rank")
    if isinstance(written.show, dict):
        show = [_show(file, written.show, "accept", "show")]
    else:
        show = [_show(file, table, "accept", "show", index) for index, table in enumerate(written.show)]
    quotas = (_quota(file, getattr(written, key), "accept", key) for key in ("quota", "user_quota"))
    return Accept(
        _gate(file, "accept", written, org),
        next(quotas),
        next(quotas),
        written.share,
        written.rank,
        tuple(show),
        booking=Booking(
            tuple(dict.fromkeys(written.slurm.partition.replace(",", " ").split())),
            written.slurm.account.strip(),
            written.slurm.qos.strip(),
            written.kubernetes.priority_class.strip(),
            tuple(sorted(written.kubernetes.node_selector.items())),
        ),
    )


def _quota(file: TomlFile, written: _Quota, *at: Key) -> Quota:
    with file.at(*at, "mem"):
        memory_mib = None if written.mem is None else parse_mib(str(written.mem))
    with file.at(*at, "per"):
        period_s = None if written.per is None else parse_duration(str(written.per))
        if period_s and written.cpu_hours is None:
            raise LidcError("this is the period of `cpu_hours`, which is missing")
    with file.at(*at, "storage"):
        storage_mib = None if written.storage is None else parse_mib(str(written.storage))
    cpu_s = None if written.cpu_hours is None else round(written.cpu_hours * 3600)
    return Quota(written.cpu, memory_mib, written.gpu, written.jobs, cpu_s, period_s, storage_mib)


def _show(file: TomlFile, table: dict[str, Any], *at: Key) -> Show:
    attributes: Attributes = {}
    caps = {}
    for name, value in table.items():
        with file.at(*at, name):
            if cap := _CAPS.get(name.lower()):
                caps[cap] = _cap(cap, value)
            elif meant := {"cpu": "Cpus", "gpu": "Gpus", "mem": "Memory", "time": "MaxRuntime"}.get(
                name.lower()
            ):
                raise LidcError(f"`show` takes attributes' names; write {meant}")
            elif len(attributes) == MAX_SHOWN_ATTRIBUTES:
                raise LidcError(f"`show` may have {MAX_SHOWN_ATTRIBUTES} attributes")
            else:
                attributes |= read_attribute(name, value)
    return Show(attributes, **caps)


def _cap(cap: str, value: object) -> int:
    """A bare number is in the attribute's own unit."""
    if isinstance(value, str) and cap not in ("cpu", "gpu"):
        return parse_duration(value) if cap == "max_runtime_s" else parse_mib(value)
    least = 1 if cap == "max_runtime_s" else 0
    if type(value) is not int or not least <= value < 2**48:
        raise LidcError("expected a whole number above zero" if least else "expected a whole number")
    return value // 1024 if cap == "disk_mib" else value


def _check_expression(file: TomlFile, text: str | None, *at: Key) -> None:
    if text is not None:
        with file.at(*at):
            expression(text)
