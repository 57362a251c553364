"""Writes docs/messages.md from the models: `python -m tests.protocol.messages`."""

import pkgutil
from importlib import import_module
from pathlib import Path

from msgspec import inspect

from lidc_agent import protocol
from lidc_agent.protocol.calls import Call
from lidc_agent.protocol.codec import Model, Signable

PAGE = Path(__file__).parents[2] / "docs/messages.md"
HEAD = """# Messages

Every call and body of [the protocol](protocol.md), written out from `lidc_agent/protocol/`,
which also has each field's bounds.

| Verb | Caller | Request | Answer |
|---|---|---|---|
"""
BODIES = """
A body is a map. A field with `?` may be left out, and is then empty, zero, false or nil, or as shown.

| Body | Fields |
|---|---|
"""
_SCALARS = {"Int": "int", "Float": "float", "Str": "text", "Bytes": "bytes", "Bool": "bool", "None": "nil"}


def text():
    found = [
        value
        for module in pkgutil.iter_modules(protocol.__path__)
        for value in vars(import_module(f"{protocol.__name__}.{module.name}")).values()
    ]
    models = {value for value in found if isinstance(value, type) and issubclass(value, Model)} - {
        Model,
        Signable,
    }
    names = [model.__name__ for model in models]

    def name(model):
        return f"{model.__module__.rpartition('.')[2]}." * (names.count(model.__name__) > 1) + model.__name__

    def kind(of):
        match of:
            case inspect.StructType():
                return name(of.cls)
            case inspect.VarTupleType():
                return f"[{kind(of.item_type)}…]"
            case inspect.TupleType():
                return f"[{', '.join(map(kind, of.item_types))}]"
            case inspect.DictType():
                return f"{{{kind(of.key_type)}: {kind(of.value_type)}}}"
            case inspect.UnionType():
                return "/".join(sorted(map(kind, of.types), key=lambda word: (word == "nil", word)))
            case inspect.Metadata():  # An OpenEnum.
                return "/".join([*(f'"{value}"' for value in sorted(of.extra["values"])), "…"])
            case inspect.LiteralType():
                return "/".join(f'"{value}"' for value in of.values)
        return _SCALARS[type(of).__name__.removesuffix("Type")]

    def fields(model):
        info = inspect.type_info(model)
        shown = (
            f"`{field.encode_name}{'?' * (not field.required)}` {kind(field.type)}"
            + (
                f" = {field.default}"
                if isinstance(field.default, int | float | str) and field.default
                else ""
            )
            for field in info.fields
        )
        return "An array: " * info.array_like + ", ".join(shown)

    calls = {
        f"| `{c.verb}` | {c.caller} | {name(c.request)} | {name(c.reply)} |\n"
        for c in found
        if isinstance(c, Call)
    }
    bodies = (f"| {name(model)} | {fields(model)} |\n" for model in models)
    return HEAD + "".join(sorted(calls)) + BODIES + "".join(sorted(bodies, key=str.lower))


if __name__ == "__main__":
    PAGE.write_text(text())
