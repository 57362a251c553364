"""Time values: a moment and a length of time, how each is written, and arithmetic on them."""

import re
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Final

from lidc_agent.classad.values import ERROR, Special, failure

DAY_S: Final = 86400
_EPOCH: Final = datetime(1970, 1, 1)
# The years 1000 to 9998, so that a moment has four digits in any zone.
_FIRST_S, _LAST_S = -30_610_051_200, 253_370_764_800
_LONGEST_S: Final = 2**53

_DATE: Final = re.compile(
    rb"""\s*+ (\d{4}) [-/]? (\d\d) [-/]? (\d\d)
    (?: [T\ ]? (\d\d) (?: :? (\d\d) (?: :? (\d\d) )? )? )?
    (?: (Z) | ([-+]) (\d\d) :? ([0-5]\d) )? \s*+""",
    re.VERBOSE | re.IGNORECASE,
)
_LENGTH: Final = re.compile(
    rb"(-)?(?:(\d{1,12})[+d])?(?:(\d{1,9})(?:h|:(?=\d+[:m])))?(?:(\d{1,9})[:m])?(?:(\d{1,15}(?:\.\d*+)?)s?)?",
    re.IGNORECASE,
)


@dataclass(frozen=True, slots=True)
class AbsTime:
    """Seconds since 1970. The zone says only how it is shown, so it takes no part in comparisons."""

    seconds: int
    offset_s: int = field(default=0, compare=False)

    @property
    def local(self) -> datetime:
        """What a clock in its zone shows."""
        return _EPOCH + timedelta(seconds=self.seconds + self.offset_s)

    @property
    def zone(self) -> str:
        """HTCondor writes UTC as -00:00."""
        hours, minutes = divmod(abs(self.offset_s) // 60, 60)
        return f"{'+' if self.offset_s > 0 else '-'}{hours:02}:{minutes:02}"

    def __str__(self) -> str:
        return self.local.isoformat() + self.zone


@dataclass(frozen=True, slots=True)
class RelTime:
    seconds: float

    @property
    def parts(self) -> tuple[int, int, int, float]:
        """The days, hours, minutes and seconds of its size."""
        minutes, seconds = divmod(abs(self.seconds), 60)
        hours, minutes = divmod(int(minutes), 60)
        return hours // 24, hours % 24, minutes, seconds

    def __str__(self) -> str:
        days, hours, minutes, seconds = self.parts
        text = f"{hours:02}:{minutes:02}:{int(seconds):02}"
        text = f"{days}+{text}" if days else text.removeprefix("00:").removeprefix("00:")
        return f"-{text}" if self.seconds <= -1 else text


def abs_time(seconds: float, offset_s: float) -> AbsTime | Special:
    is_valid = _FIRST_S <= seconds < _LAST_S and abs(offset_s) <= DAY_S
    return AbsTime(int(seconds), int(offset_s)) if is_valid else ERROR


def rel_time(seconds: float) -> RelTime | Special:
    """There is no negative zero, as its text could not show one."""
    return RelTime(float(seconds) or 0.0) if abs(seconds) <= _LONGEST_S else ERROR


def read_abs_time(text: bytes, offset_s: float) -> AbsTime | Special:
    """`offset_s` is the zone of a text that names none."""
    if not (found := _DATE.fullmatch(text)):
        return ERROR
    year, month, day, hour, minute, second = (int(part or 0) for part in found.groups()[:6])
    utc, sign, zone_hours, zone_minutes = found.groups()[6:]
    if utc:
        offset_s = 0
    elif sign:
        offset_s = int(sign + b"1") * (int(zone_hours) * 3600 + int(zone_minutes) * 60)
    try:
        local = datetime(year, month, day, hour, minute, second)
    except ValueError:
        return ERROR
    return abs_time((local - _EPOCH).total_seconds() - offset_s, offset_s)


def read_rel_time(text: bytes) -> RelTime | Special:
    if not (found := _LENGTH.fullmatch(b"".join(text.split()))):
        return ERROR
    days, hours, minutes, seconds = (float(part or 0) for part in found.groups()[1:])
    total_s = days * DAY_S + hours * 3600 + minutes * 60 + seconds
    return rel_time(-total_s if found[1] else total_s)


def calculate(symbol: str, left: object, right: object) -> AbsTime | RelTime | Special:
    """Arithmetic on operands that are not both numbers."""
    match left, symbol, right:
        case (AbsTime() as moment, "+", RelTime(seconds)) | (RelTime(seconds), "+", AbsTime() as moment):
            return abs_time(moment.seconds + int(seconds), moment.offset_s)
        case AbsTime() as moment, "-", RelTime(seconds):
            return abs_time(moment.seconds - int(seconds), moment.offset_s)
        case (AbsTime(first), "-", AbsTime(second)) | (RelTime(first), "-", RelTime(second)):
            return rel_time(first - second)
        case RelTime(seconds), "+", RelTime(more):
            return rel_time(seconds + more)
        case (_, _, bool()) | (bool(), _, _):
            return failure(left, right)
        case (RelTime(seconds), "*", int(factor) | float(factor)) | (
            int(factor) | float(factor),
            "*",
            RelTime(seconds),
        ):
            return rel_time(seconds * factor)
        case RelTime(seconds), "/", int(divisor) | float(divisor):
            return rel_time(seconds / divisor) if divisor else ERROR
    return failure(left, right)
