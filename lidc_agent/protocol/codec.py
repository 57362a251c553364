"""Message bodies: frozen models, written as msgpack maps and validated once, when read."""

from typing import Annotated, ClassVar, TypeVar

import msgspec
from msgspec import Meta

from lidc_agent.errors import LidcError

VERSION = 1

Count = Annotated[int, Meta(ge=0, le=2**53)]
Digest = Annotated[bytes, Meta(min_length=32, max_length=32)]
Text = Annotated[str, Meta(max_length=4096)]
Word = Annotated[str, Meta(pattern=r"\A[A-Za-z_][A-Za-z0-9_]{0,63}\Z")]
Scalar = bool | int | float | Text


class Model(msgspec.Struct, frozen=True, omit_defaults=True):
    """Readers ignore fields that they do not know, so a later release may add fields with defaults."""


class Signable(Model, frozen=True):
    """A body that is signed by itself, so that it can be stored or passed on."""

    # Part of the signed name, so it never changes. The trust schema says who may sign each kind.
    KIND: ClassVar[str]


class Malformed(LidcError):
    """Bytes that are not the message they should be."""


class Versioned(Model, frozen=True):
    """The version rises only for a change that an earlier release could not ignore."""

    v: Count

    def __post_init__(self) -> None:
        if self.v > VERSION:
            raise Malformed(
                f"a message has protocol version {self.v}, and its reader knows only {VERSION}; "
                "upgrade the older lidc-agent"
            )


M = TypeVar("M", bound=Model)
_SKIPPER = msgspec.msgpack.Decoder(msgspec.Raw)


def encode(message: Model) -> bytes:
    return msgspec.msgpack.encode(message)


def decode(body: bytes, model: type[M]) -> M:
    try:
        # A decoder makes room for the length that each nested array claims. Skipping through first takes no
        # memory, and shows that the items are there.
        _SKIPPER.decode(body)
        return msgspec.msgpack.decode(body, type=model)
    except (ValueError, TypeError, RecursionError, msgspec.DecodeError) as error:
        raise Malformed(f"malformed {model.__name__} message: {str(error)[:200]}") from None


def encode_versioned(message: Model) -> bytes:
    """For a body that travels with no envelope to carry the version."""
    return msgspec.msgpack.encode({"v": VERSION} | msgspec.to_builtins(message, builtin_types=(bytes,)))
