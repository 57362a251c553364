"""Compares two versions of lidc.toml, and says which changes a running agent can take up."""

from collections.abc import Mapping
from typing import TypeVar

from msgspec import Struct, structs

from lidc_agent.folder.settings import Settings

S = TypeVar("S", bound=Struct)

# Whole tables, and single keys. Any other setting needs a restart.
_RELOADABLE = {
    *("format", "attributes", "timezone", "resources", "lake", "tes"),
    *(f"slurm.{key}" for key in ("partition", "account", "qos", "queue", "poll")),
    *(
        f"kubernetes.{key}"
        for key in ("node_selector", "tolerations", "priority_class", "queue", "scales_to")
    ),
    *(f"kubernetes.{key}" for key in ("pull_secrets", "pull_policy")),
    *(f"kubernetes.{step}_timeout" for step in ("schedule", "pull", "start")),
}


def is_reloadable(key: str) -> bool:
    return key in _RELOADABLE or key.partition(".")[0] in _RELOADABLE


def flattened(table: Struct, prefix: str = "") -> dict[str, str]:
    """Each setting's value as text, by a key such as `slurm.qos`."""
    flat: dict[str, str] = {}
    for name, value in structs.asdict(table).items():
        if isinstance(value, Struct):
            flat |= flattened(value, f"{prefix}{name}.")
        elif isinstance(value, dict):
            flat[prefix + name] = repr(sorted(value.items()))
        elif value is not None:
            flat[prefix + name] = repr(value)
    return flat


def changed_keys(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key))


def reloaded(running: Settings, written: Settings) -> Settings:
    """The running settings, with those of the written ones that need no restart."""
    return _merged(running, written, "")


def _merged(running: S, written: S, prefix: str) -> S:
    changes = {}
    for name, new in structs.asdict(written).items():
        old = getattr(running, name)
        if is_reloadable(prefix + name):
            changes[name] = new
        elif isinstance(old, Struct) and isinstance(new, Struct):
            changes[name] = _merged(old, new, f"{prefix}{name}.")
    return structs.replace(running, **changes)
