"""Sizes and durations as people type and read them."""

import math
import re
from datetime import UTC, datetime
from fractions import Fraction

from lidc_agent.errors import UsageError

KIB, MIB, GIB, TIB = 2**10, 2**20, 2**30, 2**40
UNITS_MS = {"us": 0.001, "ms": 1.0, "s": 1000.0}
_LARGEST = 2**60
_NUMBER = r"(\d{1,20}(?:\.\d{1,20})?|\.\d{1,20})"

# A lone letter is binary, as in Slurm and HTCondor; "GB" is decimal, as the standard has it.
_BYTES = {"b": 1} | {
    letter + suffix: base**power
    for power, letter in enumerate("kmgtp", 1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_SECONDS = {
    word: seconds
    for seconds, words in (
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86400, "d day days"),
    )
    for word in words.split()
}
# Days have three digits at most, so that the month 2024-03 is not taken for a time.
_SLURM_DAYS = re.compile(r"(?P<d>[0-9]{1,3})-(?P<h>[0-9]{1,2})(?::(?P<m>[0-9]{1,2})(?::(?P<s>[0-9]{1,2}))?)?")
_SLURM_HOURS = re.compile(r"(?P<h>[0-9]{1,6}):(?P<m>[0-9]{1,2}):(?P<s>[0-9]{1,2})")


def parse_size(text: str) -> int:
    """Return the bytes in `4GiB`, `512 MB` or `1.5g`."""
    found = re.fullmatch(rf"{_NUMBER}\s*([a-z]*)", text.strip().lower())
    if not found:
        raise UsageError(f"{text!r} is not a size; write a number and a unit, such as 4GiB or 512MiB")
    number, unit = found.groups()
    if not unit:
        raise UsageError(f"the size {text!r} needs a unit, such as {number}GiB or {number}MiB")
    if unit not in _BYTES:
        raise UsageError(f"the size {text!r} has an unknown unit; use KiB, MiB, GiB, TiB, or KB, MB, GB, TB")
    size = math.ceil(Fraction(number) * _BYTES[unit])
    if size > _LARGEST:
        raise UsageError(f"the size {text!r} is too large")
    return size


def parse_mib(text: str) -> int:
    """Return a size in MiB, rounded up."""
    return -(-parse_size(text) // MIB)


def parse_duration(text: str, least_s: int = 1) -> int:
    """Return the seconds in `90s`, `2h`, `1d12h` or Slurm's `1-12:00:00`, rounded up."""
    typed = text.strip().lower()
    # Slurm reads `30` as minutes and `1:30` as minutes and seconds, but many who type them mean hours.
    if re.fullmatch(_NUMBER, typed):
        raise UsageError(f"the time {text!r} needs a unit, such as {typed}s, {typed}m or {typed}h")
    if found := re.fullmatch(r"([0-9]{1,6}):([0-9]{2})", typed):
        first, second = map(int, found.groups())
        raise UsageError(
            f"the time {text!r} may be hours and minutes, or minutes and seconds as in Slurm; "
            f"write {first}h{second}m or {first}m{second}s"
        )
    if found := _SLURM_DAYS.fullmatch(typed) or _SLURM_HOURS.fullmatch(typed):
        typed = "".join(number + unit for unit, number in found.groupdict().items() if number)
    part = rf"{_NUMBER}\s*([a-z]+)\s*"
    parts = re.findall(part, typed) if re.fullmatch(f"(?:{part}){{1,4}}", typed) else []
    if not parts or any(unit not in _SECONDS for _, unit in parts):
        raise UsageError(f"{text!r} is not a time; write it like 90s, 30m, 2h, 1d12h or 1-12:00:00")
    seconds = math.ceil(sum(Fraction(number) * _SECONDS[unit] for number, unit in parts))
    if not least_s <= seconds <= 3650 * 86400:
        raise UsageError(f"the time {text!r} must be between {format_duration(least_s)} and ten years")
    return seconds


def parse_ms(text: str, what: str) -> float:
    """Return the milliseconds in `20ms`, `500us` or `1.5s`."""
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?|\.\d+)\s*(us|ms|s)", str(text).strip().lower())
    if not (found and float(found[1])):
        raise UsageError(f"{what}: {str(text)[:40]!r} is not a time above zero with a unit, such as 10ms")
    return float(found[1]) * UNITS_MS[found[2]]


def parse_mbps(text: str) -> float:
    """Return the megabits a second in `500Mbit/s`, `1 Gbps` or `100MB/s`. A capital B means bytes."""
    found = re.fullmatch(
        rf"{_NUMBER}\s*((?i:[kmgt]i?)?)((?i:bits?|bytes?)|b|B)(?i:/s|/sec|ps)?", str(text).strip()
    )
    if not found or not float(found[1]):
        raise UsageError(
            f"{text!r} is not a bandwidth; write a number and a unit, such as 1Gbit/s or 100MB/s"
        )
    number, prefix, unit = found[1], found[2].lower(), found[3]
    factor = (1024 if "i" in prefix else 1000) ** (" kmgt".index(prefix[:1] or " "))
    return float(float(number) * factor * (8 if unit == "B" or "y" in unit.lower() else 1) / 1e6)


def format_mbps(mbps: float) -> str:
    return f"{mbps / 1000:g} Gbit/s" if mbps >= 1000 else f"{mbps:g} Mbit/s"


def format_size(size_bytes: int) -> str:
    for unit, name in ((TIB, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if size_bytes >= unit:
            return f"{size_bytes / unit:.1f}".removesuffix(".0") + name
    return f"{size_bytes}B"


def format_moment(seconds: float) -> str:
    """For a text that crosses time zones."""
    return datetime.fromtimestamp(min(max(seconds, 0), 2**37), UTC).strftime("%Y-%m-%d %H:%M UTC")


def format_duration(seconds: float) -> str:
    left, parts = max(0, round(seconds)), []
    for unit, name in ((86400, "d"), (3600, "h"), (60, "m"), (1, "s")):
        count, left = divmod(left, unit)
        if count:
            parts.append(f"{count}{name}")
    return "".join(parts[:2]) or "0s"
