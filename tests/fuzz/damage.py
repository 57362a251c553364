"""Changes deep inside nested TLV and msgpack, with the lengths around them put right.

Changing bytes blindly nearly always breaks an outer length, and then no inner parser runs.
"""

from contextlib import suppress

import msgpack

from lidc_agent.net import tlv

AWKWARD_VALUES = [
    *(None, True, 0, -1, 2**31, 2**53, 2**53 + 1, 2**63, 2**64 - 1, -(2**63)),
    *(0.5, -0.0, 1e308, float("inf"), float("nan")),
    *("", "..", "a/b", "a\0", "é" * 200, "x" * 4097, b"", b"\xff", bytes(32)),
    *([], [[]], {}, {"": {}}, {0: 0}, {b"a": None}, msgpack.ExtType(1, b""), msgpack.Timestamp(2**40)),
]
AWKWARD_BYTES = [
    *(bytes((byte,)) for byte in b'\0\xfc\xfd\xfe\xff/%&=@.,"\\()[]{}- \n'),
    *(b"..", b"%2F", b"%00", b"%ff", b"%40", b"@1", b"/v=1", b"0", b"9" * 20, b"x" * 300, b"\xff" * 8),
    *(letter.encode() for letter in "é\u0663\u017f\u212a\u2028"),
]
_KINDS = (0, 1, 2, 7, 8, 32, 50, 54, 58, 252, 253, 2**16, 2**32 - 1)


def damaged(data, random):
    if random.random() < 0.9:
        with suppress(ValueError, msgpack.UnpackException):
            if isinstance(value := msgpack.unpackb(data), dict | list):
                return msgpack.packb(_damaged_value(value, random))
        with suppress(tlv.BadPacket):
            parts = list(tlv.elements(data, 0, len(data)))
            if parts and all(kind < 2**32 for kind, *_ in parts):
                return _damaged_element(data, random.choice(parts), random)
    at = random.randint(0, len(data))
    other = random.randint(0, len(data))
    put = random.choice((b"", random.randbytes(1), random.choice(AWKWARD_BYTES), data[other : other + 12]))
    return data[:at] + put + data[at + random.choice((0, 1, len(put), len(data))) :]


def _damaged_element(data, part, random):
    kind, start, value, end = part
    if random.random() < 0.75:
        put = tlv.element(kind, damaged(data[value:end], random))
    else:
        retyped = tlv.element(random.choice(_KINDS), data[value:end])
        padded = b"\xfe" + kind.to_bytes(4) + b"\xff" + (end - value).to_bytes(8) + data[value:end]
        put = random.choice((b"", data[start:end] * 2, tlv.element(kind, b""), retyped, padded))
    return data[:start] + put + data[end:]


def _damaged_value(value, random):
    if random.random() < 0.1:
        return random.choice(AWKWARD_VALUES)
    if isinstance(value, bytes):
        return damaged(value, random)
    if isinstance(value, str):
        return damaged(value.encode(), random).decode(errors="replace")
    if isinstance(value, dict) and value:
        key = random.choice(list(value))
        rest = {other: item for other, item in value.items() if other != key}
        if random.random() < 0.8:
            return value | {key: _damaged_value(value[key], random)}
        return random.choice(
            (rest, rest | {damaged(str(key).encode(), random).decode("latin-1"): value[key]})
        )
    if isinstance(value, list) and value:
        at = random.randrange(len(value))
        put = (
            [_damaged_value(value[at], random)]
            if random.random() < 0.8
            else [value[at]] * random.choice((0, 2, 9))
        )
        return value[:at] + put + value[at + 1 :]
    return random.choice(AWKWARD_VALUES)
