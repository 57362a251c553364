"""Prints results on stdout, and progress and hints on stderr. It escapes control codes, which peers could send."""

import re
import sys
from collections.abc import Callable, Sequence
from datetime import datetime

import click

from lidc_agent.errors import LidcError, UsageError

_CONTROLS = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

Command = Callable[..., None]


def stacked(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    """One decorator for several options, which `--help` lists in this order."""

    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _remember(context: click.Context, option: click.Parameter, value: str | None) -> None:
    if value is not None:
        context.meta[str(option.name)] = value


dir_option = click.option(
    "--dir",
    metavar="DIR",
    expose_value=False,
    callback=_remember,
    help="The agent's or user's folder. Default: $LIDC_DIR, else the platform's usual place.",
)
via_option = click.option(
    "--via",
    metavar="HOST:PORT",
    expose_value=False,
    callback=_remember,
    help="Ask through this agent, of any org in the overlay, and not through your own.",
)
overwrite_option = click.option(
    "--overwrite",
    is_flag=True,
    help="Also replace files that lidc did not write, or that have changed since.",
)
selection_options = stacked(
    click.option(
        "--exclude", metavar="GLOB", multiple=True, help="Leave these out of a folder that is sent."
    ),
    click.option(
        "--include", metavar="GLOB", multiple=True, help="Send these though they look like secrets."
    ),
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def plain(text: object) -> str:
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), str(text))


def local_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).strftime("%Y-%m-%d %H:%M:%S")


def show(text: object = "") -> None:
    click.echo(plain(text))


def tell(text: object = "") -> None:
    click.echo(plain(text), err=True)


def confirm(what: str) -> None:
    """Ask before a command that touches many jobs. With no terminal, it needs --yes."""
    if not (sys.stdin.isatty() and sys.stderr.isatty()):
        raise UsageError(f"{what[0].lower()}{what[1:]}; add --yes to go ahead")
    if not click.confirm(plain(f"{what}. Go ahead?"), err=True):
        raise LidcError("nothing was changed")


def show_json(value: object) -> None:
    import json

    click.echo(json.dumps(value, indent=2))


def show_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [[plain("-" if cell is None else cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    click.echo("".join(f"{line}\n" for line in lines), nl=False)
