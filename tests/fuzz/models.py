"""Every message model, found by looking through the protocol, and a filled-in example of each."""

import pkgutil
import re
from importlib import import_module

from msgspec import inspect

from lidc_agent import protocol
from lidc_agent.overlay.records import Body
from lidc_agent.protocol.calls import Call
from lidc_agent.protocol.codec import Model
from lidc_agent.protocol.data import CHUNK_BYTES, Entry, Listing

LISTING = Listing(
    True,
    (
        Entry("a", 1, bytes(32), True),
        Entry("a.b/c", 0, b""),
        Entry("a0/é/d", CHUNK_BYTES + 1, bytes(64)),
        Entry("a0/é/e", 0, b""),
    ),
)
# One of these must match each pattern that a field has.
_TEXTS = ("text", "sha256:" + "0" * 64, "abcdef-" + "a" * 16, "a" * 12, "a/b")


def _find():
    found = set(Body.__args__)
    for module in pkgutil.walk_packages(protocol.__path__, f"{protocol.__name__}."):
        for value in vars(import_module(module.name)).values():
            if isinstance(value, Call):
                found |= {value.request, value.reply}
            elif isinstance(value, type) and issubclass(value, Model):
                found.add(value)
    return sorted(found, key=lambda model: (model.__module__, model.__name__))


MODELS = _find()


def example(model):
    return _example(inspect.type_info(model))


def _example(kind):
    match kind:
        case inspect.StructType(cls=model, fields=fields):
            return LISTING if model is Listing else model(**{f.name: _example(f.type) for f in fields})
        case inspect.UnionType(types=types):
            return _example(next(each for each in types if not isinstance(each, inspect.NoneType)))
        case inspect.VarTupleType():
            return (_example(kind.item_type),) * (kind.min_length or 1)
        case inspect.TupleType():
            return tuple(map(_example, kind.item_types))
        case inspect.DictType():
            return {_example(kind.key_type): _example(kind.value_type)}
        case inspect.LiteralType():
            return kind.values[0]
        case inspect.Metadata():  # An OpenEnum.
            return kind.extra["values"][0]
        case inspect.StrType():
            for text in _TEXTS:
                if re.search(kind.pattern or "", text):
                    return text[: kind.max_length]
        case inspect.BytesType():
            return b"b" * (kind.min_length or 1)
        case inspect.BoolType():
            return True
        case inspect.IntType():
            return max(kind.ge or 0, 1)
        case inspect.FloatType():
            return float(max(kind.ge or 0, 1))
    raise NotImplementedError(f"no example of {kind} can be made; add one here")
