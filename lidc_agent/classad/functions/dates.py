"""Functions of dates and times. The time and the local zone come from the evaluation, never from this machine."""

import re
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import Final

from lidc_agent.classad.evaluation import Attributes, Datum, Evaluation, Record
from lidc_agent.classad.functions.signature import Function
from lidc_agent.classad.limits import check_string_size
from lidc_agent.classad.times import DAY_S, AbsTime, RelTime, abs_time, read_abs_time, read_rel_time, rel_time
from lidc_agent.classad.values import ERROR, UNDEFINED, Special, failure, key_of

# The steps for making a date, or for writing one of its fields.
_STEPS: Final = 16
_DIRECTIVE: Final = re.compile(rb"%(-?)([aAbBcCdDeFgGhHIjklmMnpPrRsStTuUVwWxXyYzZ%])")
_DATE_FIELDS: Final = ("Year", "Month", "Day", "Hours", "Minutes", "Seconds")


def _local_offset_s(state: Evaluation) -> int:
    return state.now.offset_s if state.now else 0


def _of_now(read: Callable[[AbsTime], Datum], state: Evaluation) -> Datum:
    return read(state.now) if state.now else UNDEFINED


def _seconds(value: Datum) -> float | None:
    if isinstance(value, RelTime):
        return value.seconds
    return value if isinstance(value, (int, float)) and not isinstance(value, bool) else None


def _abs_time(state: Evaluation, value: "Datum | None" = None, zone: "Datum | None" = None) -> Datum:
    if value is None:
        return state.now or UNDEFINED
    state.charge(_STEPS)
    offset_s = _local_offset_s(state) if zone is None else _seconds(zone)
    if offset_s is None:
        return ERROR
    if isinstance(value, AbsTime):
        return value
    if isinstance(value, bytes):
        return read_abs_time(value, offset_s)
    seconds = _seconds(value)
    return failure(value) if seconds is None else abs_time(seconds, offset_s)


def _rel_time(state: Evaluation, value: Datum) -> Datum:
    if isinstance(value, bytes):
        state.charge(_STEPS + len(value) // 4)
        return read_rel_time(value)
    seconds = value.seconds if isinstance(value, AbsTime) else _seconds(value)
    return failure(value) if seconds is None else rel_time(seconds)


def _moment(state: Evaluation, value: Datum) -> AbsTime | Special:
    """A number is seconds since 1970."""
    if isinstance(value, AbsTime):
        return value
    seconds = None if isinstance(value, RelTime) else _seconds(value)
    return ERROR if seconds is None else abs_time(seconds, _local_offset_s(state))


def _split_time(state: Evaluation, value: Datum) -> Datum:
    state.charge(2 * _STEPS)
    fields: dict[str, Datum]
    if isinstance(value, RelTime):
        days, hours, minutes, seconds = value.parts
        fields = {
            "Type": b"RelativeTime",
            "Days": days,
            "Hours": hours,
            "Minutes": minutes,
            "Seconds": seconds,
        }
        if value.seconds < 0:  # The largest part that is not zero has the sign.
            name, size = next(part for part in zip(list(fields)[1:], value.parts, strict=True) if part[1])
            fields[name] = -size
    elif isinstance(moment := _moment(state, value), AbsTime):
        parts = dict(zip(_DATE_FIELDS, moment.local.timetuple()[:6], strict=True))
        fields = {"Type": b"AbsoluteTime", **parts, "Offset": moment.offset_s}
    else:
        return failure(value)
    attributes = Attributes()
    for name, field in fields.items():
        attributes[key_of(name)] = field
        attributes.names[key_of(name)] = name
    return Record(state.my, state.target, (attributes,))


def _joined_time(state: Evaluation, split: Record) -> AbsTime | Special:
    """The moment that `splitTime` made this ad of."""
    *parts, offset_s = (state.read(split, key_of(name)) for name in (*_DATE_FIELDS, "Offset"))
    numbers = tuple(part for part in parts if type(part) is int)
    if type(offset_s) is not int or len(numbers) < len(parts):
        return ERROR
    return read_abs_time(b"%04d-%02d-%02dT%02d:%02d:%02d" % numbers, offset_s)


def _format_time(state: Evaluation, value: "Datum | None" = None, template: Datum = b"%c") -> Datum:
    if value is None and state.now is None:
        return UNDEFINED
    given = state.now if value is None else value
    moment = (
        _joined_time(state, given)
        if isinstance(given, Record)
        else _moment(state, ERROR if given is None else given)
    )
    if isinstance(moment, Special) or not isinstance(template, bytes):
        return ERROR
    state.charge(_STEPS * (1 + template.count(b"%")))
    text = _DIRECTIVE.sub(partial(_field, moment), template)
    check_string_size(len(text))
    return text


def _field(moment: AbsTime, directive: re.Match[bytes]) -> bytes:
    """C's strftime would take the zone from this machine, so the fields that depend on it are written here."""
    zone = moment.zone.replace(":", "") if moment.offset_s else "+0000"
    of_zone = {b"s": str(moment.seconds), b"z": zone, b"Z": zone if moment.offset_s else "UTC"}
    return (of_zone.get(directive[2]) or moment.local.strftime(directive[0].decode())).encode()


def _part(
    of_date: Callable[[datetime], int] | None, index: int | None, state: Evaluation, value: Datum
) -> Datum:
    """A part of a moment in the local zone, or one of `RelTime.parts`."""
    state.charge(_STEPS)
    if isinstance(value, AbsTime) and of_date:
        return of_date(AbsTime(value.seconds, _local_offset_s(state)).local)
    if isinstance(value, RelTime) and index is not None:
        size = int(value.parts[index])
        return -size if value.seconds < 0 else size
    return ERROR


FUNCTIONS: Final = {
    "time": Function(partial(_of_now, lambda now: now.seconds), 0, 0),
    "currentTime": Function(partial(_of_now, lambda now: now), 0, 0),
    "dayTime": Function(partial(_of_now, lambda now: rel_time((now.seconds + now.offset_s) % DAY_S)), 0, 0),
    "timeZoneOffset": Function(partial(_of_now, lambda now: rel_time(now.offset_s)), 0, 0),
    "absTime": Function(_abs_time, 0, 2),
    "relTime": Function(_rel_time, 1, 1),
    "splitTime": Function(_split_time, 1, 1),
    "formatTime": Function(_format_time, 0, 2),
    "getYear": Function(partial(_part, lambda date: date.year, None), 1, 1),
    "getMonth": Function(partial(_part, lambda date: date.month, None), 1, 1),
    "getDayOfYear": Function(partial(_part, lambda date: date.timetuple().tm_yday - 1, None), 1, 1),
    "getDayOfMonth": Function(partial(_part, lambda date: date.day, None), 1, 1),
    "getDayOfWeek": Function(partial(_part, lambda date: date.isoweekday() % 7, None), 1, 1),
    "getDays": Function(partial(_part, None, 0), 1, 1),
    "getHours": Function(partial(_part, lambda date: date.hour, 1), 1, 1),
    "getMinutes": Function(partial(_part, lambda date: date.minute, 2), 1, 1),
    "getSeconds": Function(partial(_part, lambda date: date.second, 3), 1, 1),
}
