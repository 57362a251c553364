"""`lidc usage` and `lidc audit`. For an admin, both read the agent's database, whether or not it is running."""

import csv
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from datetime import UTC, datetime
from itertools import starmap

import click
from msgspec.structs import asdict, replace

from lidc_agent.cli import moments
from lidc_agent.cli.connect import chosen_folder, in_session
from lidc_agent.cli.output import dir_option, json_option, local_time, show, show_json, show_table, tell
from lidc_agent.errors import UsageError
from lidc_agent.host.audit import Audit
from lidc_agent.host.clock import Host
from lidc_agent.matching.store import GROUPINGS, UsageStore
from lidc_agent.protocol.control import (
    OWN_ATTEMPTS,
    OWN_USAGE,
    AttemptUsage,
    AttemptUsages,
    UsageQuery,
    UsageTotal,
)
from lidc_agent.protocol.request import is_job_id

AMOUNTS = ("jobs", "cpu_hours", "memory_gib_hours", "gpu_hours")


_since = click.option(
    "--since", metavar="WHEN", callback=moments.past, help="A date such as 2026-01-31, or 30d."
)


@click.command()
@click.option("--by", help=f"Any of {', '.join(GROUPINGS)}. Default: org,user,app.")
@click.option("--jobs", "by_attempt", is_flag=True, help="A row for each attempt, with its backend's id.")
@_since
@click.option("--until", metavar="WHEN", callback=moments.past, help="Before then.")
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@dir_option
def usage(
    by: str | None, by_attempt: bool, since: float | None, until: float | None, as_json: bool, as_csv: bool
) -> None:
    """CPU-, memory- and GPU-hours that this cluster has given, and that its users have received.

    In a user's folder, those of her own jobs. ORG is the other side: the job's org if given, and the org that ran it
    if received. An attempt counts once it has ended, by what it reserved.
    """
    columns = tuple(dict.fromkeys(("org,user,app" if by is None else by).lower().replace(",", " ").split()))
    if unknown := [column for column in columns if column not in GROUPINGS]:
        raise UsageError(f"--by takes {', '.join(GROUPINGS)}, and not {unknown[0]!r}")
    if as_json and as_csv:
        raise UsageError("give one of --json and --csv")
    if by_attempt and by is not None:
        raise UsageError("give one of --by and --jobs")
    query = UsageQuery(columns, since or 0, until)
    if by_attempt:
        heading = list(AttemptUsage.__struct_fields__)
        rows = [asdict(row) for row in _attempts(query)]
    else:
        heading = ["direction", *columns, *AMOUNTS]
        rows = [
            {"direction": total.direction, **total.group, **{name: getattr(total, name) for name in AMOUNTS}}
            for total in _totals(query)
        ]
    if as_json:
        show_json(rows)
    elif as_csv:
        csv.writer(sys.stdout).writerows([heading, *(starmap(_cell, row.items()) for row in rows)])
    elif rows:
        cells = (list(starmap(_shown, row.items())) for row in rows)
        show_table([[word.replace("_", "-").upper() for word in heading], *cells])
    else:
        tell("No job has ended in that time.")


def _totals(query: UsageQuery) -> Sequence[UsageTotal]:
    if chosen_folder().settings.agents:
        return in_session(lambda session: session.call(OWN_USAGE, query)).rows
    with closing(chosen_folder().database()) as database:
        return UsageStore(database, Host()).report(query)


def _attempts(query: UsageQuery) -> Iterator[AttemptUsage]:
    def page(after: int) -> AttemptUsages:
        if chosen_folder().settings.agents:
            return in_session(lambda session: session.call(OWN_ATTEMPTS, replace(query, after=after)))
        with closing(chosen_folder().database()) as database:
            return UsageStore(database, Host()).attempts(replace(query, after=after))

    found = AttemptUsages((), 0)
    while found.next is not None:
        found = page(found.next)
        yield from found.rows


def _shown(column: str, value: object) -> object:
    if not isinstance(value, float):
        return value
    return local_time(value) if column == "ended_at" else f"{value:,.3f}"


def _cell(column: str, value: str | int | float | None) -> str:
    """A spreadsheet would make a formula, a number or a date of some names. A leading ' keeps them text."""
    if value is None:
        return ""
    if column == "ended_at":
        return datetime.fromtimestamp(float(value), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    if column == "backend_id" and str(value).isdigit():
        return str(value)
    if isinstance(value, str):
        return value if value[:1].isalpha() or is_job_id(value) else f"'{value}"
    return f"{value:.6f}" if isinstance(value, float) else str(value)


@click.command()
@_since
@json_option
@dir_option
def audit(since: float | None, as_json: bool) -> None:
    """List every accept, refusal, grant and change of trust at this agent, the newest last."""
    with closing(chosen_folder().database()) as database:
        number = 0
        for number, entry in enumerate(Audit(database, Host()).entries(since or 0), 1):
            if as_json:  # Entry by entry, since there may be millions.
                click.echo(("[" if number == 1 else ",") + json.dumps(entry._asdict()))
            else:
                again = f" ({entry.times} times)" if entry.times > 1 else ""
                show(f"{local_time(entry.at)}  {entry.event:<10}  {entry.subject}  {entry.detail}{again}")
        if as_json:
            click.echo("]" if number else "[]")
