"""Weekly time windows, such as "Mon-Fri 18:00-06:00". A moment is a minute of the week, from Monday 00:00."""

import re
from collections.abc import Iterable
from datetime import datetime, timedelta, tzinfo

from lidc_agent.classad import AbsTime
from lidc_agent.errors import UsageError

DAY, WEEK = 24 * 60, 7 * 24 * 60
_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_TIME = r"(\d\d?)(?::([0-5]\d))?"

# (first minute, length)
Windows = tuple[tuple[int, int], ...]


def cluster_time(now: float, utc_offset_s: int) -> AbsTime:
    """The time that rules see. It moves once a minute, so that a verdict can be reused until then."""
    return AbsTime(int(now) // 60 * 60, utc_offset_s)


def minute_of_week(time: AbsTime) -> int:
    return ((time.seconds + time.offset_s) // 60 + 3 * DAY) % WEEK  # The epoch was a Thursday.


def format_minute(minute: int) -> str:
    return f"{_DAYS[minute % WEEK // DAY][:3].title()} {minute % DAY // 60:02}:{minute % 60:02}"


def read_moment(text: str) -> int:
    found = re.fullmatch(rf"\s*([a-z]+)\s*{_TIME}\s*", text.lower())
    if not found or int(found[2]) > 23:
        raise UsageError(f'{text[:60]!r} is not a time of the week; write it like "Sat 14:30"')
    return _day(found[1]) * DAY + int(found[2]) * 60 + int(found[3] or 0)


def read_time(text: str, now: AbsTime, zone: tzinfo | None) -> AbsTime:
    """A date and time in `zone`, which by default is this machine's; or the next such time of the week."""
    if not text.strip()[:1].isdigit():
        minutes = (read_moment(text) - minute_of_week(now)) % WEEK
        return AbsTime(now.seconds + 60 * minutes, now.offset_s)
    try:
        typed = datetime.fromisoformat(text.strip())
        local = (typed if typed.tzinfo else typed.replace(tzinfo=zone)).astimezone(zone)
    except (ValueError, OverflowError):
        raise UsageError(f'{text[:60]!r} is not a date; write it like "2030-06-30 14:30"') from None
    return cluster_time(local.timestamp(), int((local.utcoffset() or timedelta()).total_seconds()))


def read_windows(texts: Iterable[str]) -> Windows:
    """A window that passes midnight belongs to the day on which it opens."""
    windows = []
    for text in texts:
        typed = re.sub(r"\s*[-\u2013\u2014]\s*", "-", " ".join(text[:200].lower().split()))
        found = re.fullmatch(rf"([a-z][a-z, -]*)?(?:{_TIME}-{_TIME})?", typed)
        if not (typed and found):
            raise UsageError(
                f'{text[:60]!r} is not a time window; write it like "Mon-Fri 18:00-06:00" or "Sat,Sun"'
            )
        opens, closes = (int(found[n] or 0) * 60 + int(found[n + 1] or 0) for n in (2, 4))
        if opens >= DAY or closes > DAY:
            raise UsageError(f"{text[:60]!r} has an hour that no day has")
        for span in re.findall(r"[^, ]+", found[1] or "mon-sun"):
            first, last = _day(span.partition("-")[0]), _day(span.rpartition("-")[2])
            for day in range(first, first + (last - first) % 7 + 1):
                windows.append((day % 7 * DAY + opens, (closes - opens) % DAY or DAY))
    return tuple(dict.fromkeys(windows))


def minutes_until_open(windows: Windows, minute: int) -> int:
    return min(
        0 if (minute - opens) % WEEK < length else (opens - minute) % WEEK for opens, length in windows
    )


def _day(word: str) -> int:
    for number, name in enumerate(_DAYS):
        if len(word) >= 3 and name.startswith(word):
            return number
    raise UsageError(f"{word!r} is not a day; write Mon, Tue, Wed, Thu, Fri, Sat or Sun")
