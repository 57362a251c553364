"""Hashes the terms of a policy file, so that the audit log can tell when they have changed.

The log holds hashes from earlier releases, so the text that is hashed must not change when the code does. Otherwise an
upgrade would log an edit that nobody made. The names in that text are therefore written out here.
"""

from hashlib import sha256

from msgspec import Struct
from msgspec.structs import fields

from lidc_agent.matching.policy import Accept, PolicyFile, Show
from lidc_agent.protocol.identity import Org
from lidc_agent.protocol.terms import Gate, Quota, Rule

# Each model's name, and the fields that are always hashed. Never extend these: a new field is hashed when it is set.
_MODELS: dict[type[Struct], tuple[str, str]] = {
    PolicyFile: ("Written", "org send accept exempt groups blocked"),
    Org: ("Org", "name key"),
    Gate: ("Gate", "apps users groups rules"),
    Rule: ("Rule", "expr hours name when message private"),
    Accept: ("Accept", "gate quota user_quota share rank show any_code"),
    Quota: ("Quota", "cpu memory_mib gpu jobs cpu_s period_s storage_mib"),
    Show: ("Show", "attributes cpu memory_mib disk_mib gpu max_runtime_s"),
}


def policy_digest(file: PolicyFile) -> str:
    return sha256(_text(file).encode()).hexdigest()[:12]


def _text(value: object) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_text, value))}{',' if len(value) == 1 else ''})"
    if not isinstance(value, Struct):
        return repr(value)
    name, always = _MODELS.get(type(value), ("", ""))
    parts = []
    for field in fields(value):
        held = getattr(value, field.name)
        default = field.default_factory() if callable(field.default_factory) else field.default
        if field.encode_name in always.split() or held != default:
            parts.append(f"{field.encode_name}={_text(held)}")
    return f"{name}({', '.join(parts)})"
