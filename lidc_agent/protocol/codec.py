"""Encodes and decodes message bodies. A body is a frozen model, written as a msgpack map and validated when read."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, ClassVar, TypeVar, get_args

import msgspec
from msgspec import Meta, Raw

from lidc_agent.errors import LidcError
from lidc_agent.protocol.versions import PLAIN_VERSION

Count = Annotated[int, Meta(ge=0, le=2**53)]
Digest = Annotated[bytes, Meta(min_length=32, max_length=32)]
Text = Annotated[str, Meta(max_length=4096)]
Word = Annotated[str, Meta(pattern=r"\A[A-Za-z_][A-Za-z0-9_]{0,63}\Z")]
Scalar = bool | int | float | Text

T = TypeVar("T")

# `OpenEnum[Literal[...]]` is for a field to which a later release may add values. The decoder takes any short
# string, and the model's __post_init__ gives the unknown ones a safe meaning. Type checkers see the Literal.
if TYPE_CHECKING:
    OpenEnum = Annotated[T, "open"]
else:

    class OpenEnum:
        def __class_getitem__(cls, values: object) -> object:
            return Annotated[str, Meta(max_length=32, extra={"values": get_args(values)})]


class Model(msgspec.Struct, frozen=True, omit_defaults=True):
    """A message or a stored record. Decoding skips unknown fields, so a later release may add some, with defaults.

    Field names are sent and stored. To rename an attribute, keep its old name with `msgspec.field(name=...)`.
    """


class Signable(Model, frozen=True):
    """A body that is signed by itself, so that it can be stored or passed on."""

    # Part of the signed name, so it never changes. The trust schema says who may sign each kind.
    KIND: ClassVar[str]


class Malformed(LidcError):
    """The bytes are not a valid message of the expected type."""


M = TypeVar("M", bound=Model)
_SKIPPER = msgspec.msgpack.Decoder(Raw)


def encode(message: Model) -> bytes:
    return msgspec.msgpack.encode(message)


def decode(body: bytes, model: type[M]) -> M:
    try:
        # A decoder allocates the length that each nested array claims, so a few bytes could claim gigabytes.
        # Skipping through the body first takes no memory, and proves that the items are there.
        _SKIPPER.decode(body)
        return msgspec.msgpack.decode(body, type=model)
    except (ValueError, TypeError, RecursionError, msgspec.DecodeError) as error:
        raise Malformed(f"malformed {model.__name__} message: {str(error)[:200]}") from None


def encode_plain(message: Model) -> bytes:
    """Encodes an answer to a stock NDN client. It has no envelope, so the body carries the version."""
    fields = msgspec.to_builtins(message, builtin_types=(bytes,))
    return msgspec.msgpack.encode({"v": PLAIN_VERSION} | fields)


def replace_unknown(message: Model, field: str, values: object, fallback: str) -> None:
    """For __post_init__: sets an OpenEnum field to `fallback` if its value is not in the Literal `values`."""
    value = getattr(message, field)
    if value is not None and value not in get_args(values):
        msgspec.structs.force_setattr(message, field, fallback)


def skipped_fields(body: bytes, message: Model) -> Iterator[str]:
    """The paths of the fields that were skipped when `body` was decoded into `message`."""
    return iter(()) if encode(message) == body else _skipped(Raw(body), message, "")


def _skipped(encoded: Raw, value: object, path: str) -> Iterator[str]:
    if isinstance(value, Model) and not value.__struct_config__.array_like:
        known = dict(zip(value.__struct_encode_fields__, msgspec.structs.astuple(value), strict=True))
        for name, part in msgspec.msgpack.decode(encoded, type=dict[str, Raw]).items():
            if name in known:
                yield from _skipped(part, known[name], f"{path}{name}.")
            else:
                yield path + name
    elif isinstance(value, tuple) and value and isinstance(value[0], Model):
        for part, item in zip(msgspec.msgpack.decode(encoded, type=list[Raw]), value, strict=True):
            yield from _skipped(part, item, path)
