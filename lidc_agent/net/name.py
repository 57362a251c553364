"""NDN names: tuples of encoded components, which python-ndn accepts as they are."""

from urllib.parse import quote, unquote

from lidc_agent.errors import UsageError
from lidc_agent.net import tlv

Name = tuple[bytes, ...]

NAME = 7
PARAMETERS_DIGEST, GENERIC, KEYWORD, SEGMENT, OFFSET, VERSION, SEQUENCE = 2, 8, 32, 50, 52, 54, 58
MAX_COMPONENTS = 64
_NUMBERED = {SEGMENT: "seg", OFFSET: "off", VERSION: "v", SEQUENCE: "seq"}


def generic(*parts: str) -> Name:
    """Always generic components: `v=1` here is text, not a version."""
    return tuple(tlv.element(GENERIC, part.encode()) for part in parts)


def numbered(kind: int, number: int) -> Name:
    return (tlv.element(kind, tlv.natural(number)),)


def value_of(component: bytes) -> bytes:
    return component[tlv.header(component, 0, len(component))[1] :]


def text_of(component: bytes) -> str:
    return value_of(component).decode(errors="replace")


def number_of(component: bytes, kind: int) -> int:
    if component[0] != kind:
        raise tlv.BadPacket(f"expected a {_NUMBERED[kind]}= component")
    return tlv.read_natural(value_of(component))


def encode(name: Name) -> bytes:
    return tlv.element(NAME, b"".join(name))


def decode(components: bytes) -> Name:
    name, start, limit = [], 0, len(components)
    while start < limit:
        is_short = start + 1 < limit and components[start] < 253 and (size := components[start + 1]) < 253
        if (end := start + 2 + size if is_short else tlv.header(components, start, limit)[2]) > limit:
            raise tlv.Truncated("an element overruns its container")
        name.append(components[start:end])
        start = end
    if not 0 < len(name) <= MAX_COMPONENTS:
        raise tlv.BadPacket(f"a name must have 1 to {MAX_COMPONENTS} components")
    return tuple(name)


def to_uri(name: Name) -> str:
    return "".join("/" + _component_uri(component) for component in name)


def unescaped(text: str) -> str:
    try:
        return unquote(text, errors="strict")
    except UnicodeDecodeError:
        raise UsageError(f"the escapes in {text[:100]!r} are not UTF-8; write a '%' itself as %25") from None


def _component_uri(component: bytes) -> str:
    kind, value = tlv.header(component, 0, len(component))[0], value_of(component)
    if kind in _NUMBERED:
        return f"{_NUMBERED[kind]}={int.from_bytes(value[:8])}"
    return ("" if kind == GENERIC else f"{kind}=") + quote(value, safe="")
