"""A policy file: which org it pins, and on what terms our jobs go there and theirs run here."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from lidc_agent.classad import Expression
from lidc_agent.errors import UsageError
from lidc_agent.matching.rules import Rule, expression
from lidc_agent.protocol.codec import Count
from lidc_agent.protocol.identity import Org, check_label
from lidc_agent.protocol.resources import Resources
from lidc_agent.tomlfile import Key, TomlFile
from lidc_agent.units import MIB, format_size, parse_mib


@dataclass(frozen=True)
class Quota:
    """The most that an org's jobs may hold at once."""

    cpu: int | None = None
    memory_mib: int | None = None
    gpu: int | None = None
    jobs: int | None = None

    def exceeded_by(self, total: Resources, jobs: int) -> str | None:
        if self.cpu is not None and total.cpu > self.cpu:
            return f"{self.cpu} CPU{'s' * (self.cpu != 1)}"
        if self.memory_mib is not None and total.memory_mib > self.memory_mib:
            return f"{format_size(self.memory_mib * MIB)} of memory"
        if self.gpu is not None and total.gpu > self.gpu:
            return f"{self.gpu} GPU{'s' * (self.gpu != 1)}"
        if self.jobs is not None and jobs > self.jobs:
            return f"{self.jobs} job{'s' * (self.jobs != 1)}"
        return None


@dataclass(frozen=True)
class Send:
    rules: tuple[Rule, ...] = ()


@dataclass(frozen=True)
class Accept:
    rules: tuple[Rule, ...] = ()
    apps: tuple[str, ...] | None = None
    quota: Quota = Quota()
    rank: Expression | None = None
    # Otherwise an app that runs the user's own code is allowed only by name.
    any_code: bool = False

    def allows_app(self, app: str, user_code: bool = False) -> bool:
        if self.apps is None:
            return self.any_code or not user_code
        return app.lower() in (name.lower() for name in self.apps)


@dataclass(frozen=True)
class Policy:
    org: Org
    send: Send | None = None
    accept: Accept | None = None


Policies = Callable[[Org], Policy]


def policy_for(org: Org, own: Org, policies: Mapping[str, Policy | None]) -> Policy:
    """Between orgs the default is no. Our own is open, unless it has a file; None marks a broken one."""
    if org == own and org.name not in policies:
        return Policy(org, Send(), Accept(any_code=True))
    policy = policies.get(org.name)
    return policy if policy and policy.org == org else Policy(org)


class _Table(msgspec.Struct, forbid_unknown_fields=True):
    pass


class _Rule(_Table):
    expr: str
    name: str = ""
    when: str | None = None
    message: str = ""


class _Send(_Table):
    require: list[_Rule] = []


class _Quota(_Table):
    cpu: Count | None = None
    mem: str | None = None
    gpu: Count | None = None
    jobs: Count | None = None


class _Accept(_Table):
    require: list[_Rule] = []
    apps: list[str] | None = None
    quota: _Quota = msgspec.field(default_factory=_Quota)
    rank: str | None = None


class _File(_Table):
    key: str
    send: _Send | None = None
    accept: _Accept | None = None


def read_policy(path: Path) -> Policy:
    """The file's name is the org's."""
    file = TomlFile(path)
    written = file.convert(_File)
    with file.at():
        name = check_label(path.name.removesuffix(".denied")[: -len(".toml")], "an org")
    with file.at("key"):
        org = Org(name, read_fingerprint(written.key))
    send = Send(_rules(file, "send", written.send.require)) if written.send else None
    return Policy(org, send, _accept(file, written.accept) if written.accept else None)


def read_fingerprint(text: str) -> str:
    digits = text.strip().lower().removeprefix("sha256:")
    if not re.fullmatch("[0-9a-f]{64}", digits):
        raise UsageError(
            "not an org's key: that is `sha256:` and 64 hex digits, as its `lidc info` prints it"
        )
    return f"sha256:{digits}"


def _accept(file: TomlFile, written: _Accept) -> Accept:
    quota = written.quota
    with file.at("accept", "quota", "mem"):
        memory_mib = None if quota.mem is None else parse_mib(quota.mem)
    return Accept(
        _rules(file, "accept", written.require),
        None if written.apps is None else tuple(written.apps),
        Quota(quota.cpu, memory_mib, quota.gpu, quota.jobs),
        None if written.rank is None else _expression(file, written.rank, "accept", "rank"),
    )


def _rules(file: TomlFile, table: str, written: list[_Rule]) -> tuple[Rule, ...]:
    return tuple(
        Rule(
            _expression(file, rule.expr, table, "require", index, "expr"),
            rule.name,
            None if rule.when is None else _expression(file, rule.when, table, "require", index, "when"),
            rule.message,
        )
        for index, rule in enumerate(written)
    )


def _expression(file: TomlFile, text: str, *keys: Key) -> Expression:
    with file.at(*keys):
        return expression(text)
