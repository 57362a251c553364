"""`lidc usage` and `lidc audit`. Both read the agent's database, whether or not it is running."""

import csv
import json
import sys
import time
from contextlib import closing, suppress
from datetime import datetime

import click

from lidc_agent.cli.connect import chosen_folder
from lidc_agent.cli.output import dir_option, json_option, local_time, show, show_json, show_table, tell
from lidc_agent.errors import UsageError
from lidc_agent.host.audit import Audit
from lidc_agent.host.clock import Host
from lidc_agent.matching.store import GROUPINGS, UsageStore
from lidc_agent.units import parse_duration

AMOUNTS = ("jobs", "cpu_hours", "memory_gib_hours", "gpu_hours")


def _moment(context: click.Context, option: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    try:
        return datetime.fromisoformat(text.strip()).timestamp()
    except ValueError:
        # 12-20 is a date that lacks its year, and not Slurm's spelling of twelve days and twenty hours.
        if not set(text) & set("-:"):
            with suppress(UsageError):
                return time.time() - parse_duration(text)
        raise click.BadParameter("write a date, as in 2026-01-31, or a time ago, as in 30d") from None


_since = click.option("--since", metavar="WHEN", callback=_moment, help="A date such as 2026-01-31, or 30d.")


@click.command()
@click.option("--by", default="org,user,app", show_default=True, help=f"Any of {', '.join(GROUPINGS)}.")
@_since
@click.option("--until", metavar="WHEN", callback=_moment, help="Before then.")
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@dir_option
def usage(by: str, since: float | None, until: float | None, as_json: bool, as_csv: bool) -> None:
    """CPU-, memory- and GPU-hours that this cluster has given, and that its users have received.

    ORG is the other side: the job's org if given, and the org that ran it if received. An attempt counts
    once it has ended, by what it reserved.
    """
    columns = list(dict.fromkeys(by.lower().replace(",", " ").split()))
    if unknown := [column for column in columns if column not in GROUPINGS]:
        raise UsageError(f"--by takes {', '.join(GROUPINGS)}, and not {unknown[0]!r}")
    if as_json and as_csv:
        raise UsageError("give one of --json and --csv")
    with closing(chosen_folder().database()) as database:
        totals = UsageStore(database, Host()).report(columns, since or 0, until or float("inf"))
    rows = [
        {"direction": total.direction, **total.group, **{name: getattr(total, name) for name in AMOUNTS}}
        for total in totals
    ]
    heading = ["direction", *columns, *AMOUNTS]
    if as_json:
        show_json(rows)
    elif as_csv:
        csv.writer(sys.stdout).writerows([heading, *(map(_cell, row.values()) for row in rows)])
    elif rows:
        cells = ([f"{v:,.3f}" if isinstance(v, float) else v for v in row.values()] for row in rows)
        show_table([[word.replace("_", "-").upper() for word in heading], *cells])
    else:
        tell("No job has ended in that time.")


def _cell(value: str | int | float) -> str:
    """A spreadsheet would make a formula, a number or a date of some names. A leading ' keeps them text."""
    if isinstance(value, str):
        return value if value[:1].isalpha() else f"'{value}"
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
