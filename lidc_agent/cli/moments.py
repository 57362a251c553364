"""Reads a point in time from an option."""

import re
import time
from contextlib import suppress
from datetime import datetime, timedelta

import click

from lidc_agent.errors import UsageError
from lidc_agent.units import parse_duration


def past(context: click.Context, option: click.Parameter, text: str | None) -> float | None:
    return None if text is None else _moment(text.strip(), -1, "or a time ago, as in 30d")


def future(context: click.Context, option: click.Parameter, text: str | None) -> float | None:
    return None if text is None else _future(text, datetime.now())


def end(context: click.Context, option: click.Parameter, text: str | None) -> float | None:
    """A time of day is the first after the command's `begin`, which must be an eager option."""
    begin = context.params.get("begin")
    return None if text is None else _future(text, datetime.fromtimestamp(begin or time.time()))


def _future(text: str, after: datetime) -> float:
    typed = text.strip().lower()
    if typed == "now":
        return time.time()
    if clock := re.fullmatch(r"([01]?[0-9]|2[0-3]):([0-5][0-9])", typed):
        today = after.replace(hour=int(clock[1]), minute=int(clock[2]), second=0, microsecond=0)
        return (today if today > after else today + timedelta(days=1)).timestamp()
    delay = re.sub(r"^(now\s*)?\+\s*", "", text.strip(), flags=re.IGNORECASE)
    moment = _moment(delay, 1, "a time of day, as in 18:00, or a time from now, as in 2h")
    if moment < time.time() - 60:
        raise click.BadParameter(f"{text} has passed")
    if moment > time.time() + 3650 * 86400:
        raise click.BadParameter(f"{text} is over ten years away")
    return moment


def _moment(text: str, direction: int, other_ways: str) -> float:
    try:
        return datetime.fromisoformat(text).timestamp()
    except ValueError:
        # 12-20 is a date that lacks its year, and not Slurm's spelling of twelve days and twenty hours.
        if not set(text) & set("-:"):
            with suppress(UsageError):
                return time.time() + direction * parse_duration(text)
        raise click.BadParameter(
            f"write a date, as in 2026-01-31 or '2026-01-31 08:00', {other_ways}"
        ) from None
