"""Renaming a class or an attribute must not change what is sent or stored.

names.txt lists every such name. It is edited by hand, so that a rename cannot pass by regenerating it.
"""

import pkgutil
from collections import Counter
from importlib import import_module
from pathlib import Path
from typing import get_args, get_type_hints

import msgspec
from msgspec import inspect

import lidc_agent
from lidc_agent.backends.local import landlock, leftovers
from lidc_agent.backends.local import records as supervisor
from lidc_agent.client.results import result_folder
from lidc_agent.folder import pairing
from lidc_agent.protocol.calls import Call
from lidc_agent.protocol.codec import Model

LISTING = Path(__file__).with_name("names.txt")
# Every Model is sent or stored. These are stored too, as JSON.
OTHERS = [pairing.Record, result_folder.Record, result_folder.Output]
OTHERS += [*supervisor.Record.__constraints__, leftovers.Patience, landlock.Rules]
ADVICE = """
After a rename, keep the old name on the wire and on disk: `new: int = msgspec.field(name="old")`.
After adding a field, a model or a verb, add it to tests/formats/names.txt.
"""


def definitions():
    modules = pkgutil.walk_packages(lidc_agent.__path__, "lidc_agent.")
    names = [module.name for module in modules if not module.name.endswith("__main__")]
    return [value for name in names for value in vars(import_module(name)).values()]


def choices(annotation):
    """The strings of the Literals in a type."""
    if isinstance(annotation, str):
        return [annotation]
    if isinstance(annotation, msgspec.Meta):
        return list((annotation.extra or {}).get("values", ()))
    return [choice for part in get_args(annotation) for choice in choices(part)]


def shape(model):
    """The names that encoding this class writes. The name of the class is not one of them."""
    if issubclass(model, msgspec.Struct):
        fields = {field.encode_name: field.type for field in msgspec.structs.fields(model)}
        info = inspect.type_info(model)
        marks = {"kind": getattr(model, "KIND", None), "tag": info.tag, "array": info.array_like}
    else:
        fields, marks = get_type_hints(model), {}
    words = [f"({mark})" if value is True else f"({mark} {value})" for mark, value in marks.items() if value]
    words += [f"{name}={'|'.join(choices(kind))}".rstrip("=") for name, kind in fields.items()]
    return " ".join(words)


def current():
    """Pairs of a label and a shape."""
    found = definitions()
    models = {value for value in found if isinstance(value, type) and issubclass(value, Model)}
    calls = {value for value in found if isinstance(value, Call)}
    pairs = [(model.__name__, shape(model)) for model in [*models, *OTHERS]]
    pairs += [("verb", f"{call.verb} (from {call.caller})") for call in calls]
    return sorted(pair for pair in pairs if pair[1])


def listed():
    lines = LISTING.read_text().splitlines()
    return [tuple(line.split(": ", 1)) for line in lines if line and not line.startswith("#")]


def lacking(pairs, others):
    extra = Counter(names for _, names in pairs) - Counter(names for _, names in others)
    return [f"{label}: {names}" for label, names in pairs if names in extra]


def test_sent_and_stored_names_are_as_listed():
    now, before = current(), listed()
    differences = [f"- {line}" for line in lacking(before, now)] + [
        f"+ {line}" for line in lacking(now, before)
    ]

    assert not differences, "\n".join([*differences, ADVICE])


def test_only_a_change_of_the_encoding_changes_a_shape():
    class Original(Model, frozen=True):
        first: int
        second: int

    class Pinned(Model, frozen=True):
        renamed: int = msgspec.field(name="first")
        second: int

    class Renamed(Model, frozen=True):
        renamed: int
        second: int

    class Reordered(Model, frozen=True):
        second: int
        first: int

    assert shape(Pinned) == shape(Original)
    assert len({shape(Original), shape(Renamed), shape(Reordered)}) == 3
