"""`lidc token` and `lidc dashboard`, which give access to the HTTP API."""

import os
import re
import sys
from urllib.parse import urlsplit

import click

from lidc_agent.cli.connect import chosen_folder, in_session
from lidc_agent.cli.output import dir_option, json_option, local_time, show, show_json, show_table, tell
from lidc_agent.errors import UsageError
from lidc_agent.folder.http import is_loopback
from lidc_agent.protocol import tokens
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.identity import Role, check_label
from lidc_agent.protocol.tokens import HttpToken, Minted, NewToken, OfToken
from lidc_agent.units import parse_duration

DASHBOARD_S = 12 * 3600


def _role() -> Role:
    """Whoever has the agent's folder is its admin."""
    return "agent" if chosen_folder().keystore.has("agent") else "user"


def _mint(wanted: NewToken) -> Minted:
    return in_session(lambda session: session.call(tokens.MINT, wanted), _role())


def _token_json(token: HttpToken) -> dict[str, object]:
    return {field: getattr(token, field) for field in HttpToken.__struct_fields__}


@click.group()
def token() -> None:
    """Tokens for the HTTP API. A user manages their own, and in the agent's folder, everyone's."""


@token.command()
@click.option("--user", metavar="NAME", help="For this user of our org. Default: you.")
@click.option(
    "--admin", is_flag=True, help="It also shows what waits and what is used, of all users together."
)
@click.option("--expires", default="30d", show_default=True, metavar="TIME", help="How long it is good.")
@click.option("--note", default="", metavar="TEXT", help="What it is for.")
@json_option
@dir_option
def create(user: str | None, admin: bool, expires: str, note: str, as_json: bool) -> None:
    """Print a new token. Whoever has it can act as its user, and it cannot be shown again."""
    if len(note) > 100:
        raise UsageError("a note may have 100 characters")
    if user is not None:
        org = chosen_folder().keystore.identity(_role()).principal.org
        user = check_label(user.removesuffix(f"@{org.name}"), "a user")
    made = _mint(NewToken(min(parse_duration(expires), 2**32), user, admin, note))
    if as_json:
        show_json(_token_json(made.token) | {"token": made.secret, "url": made.url})
        return
    show(made.secret)
    tell(
        f"Token {made.token.id} of {made.token.user} is good until {local_time(made.token.expires_at)}. Try:"
    )
    tell(f'  curl -H "Authorization: Bearer $TOKEN" {made.url}/v1/apps')


@token.command()
@json_option
@dir_option
def ls(as_json: bool) -> None:
    """List the tokens that are still good."""
    found = in_session(lambda session: session.call(tokens.LIST, Nothing()), _role()).tokens
    if as_json:
        show_json(list(map(_token_json, found)))
    elif found:
        rows = [
            (t.id, t.user, "yes" if t.admin else "no", local_time(t.expires_at), t.note or None)
            for t in found
        ]
        show_table([("ID", "USER", "ADMIN", "EXPIRES", "NOTE"), *rows])
    else:
        tell("There are no tokens; `lidc token create` makes one.")


@token.command()
@click.argument("token_id", metavar="ID")
@dir_option
def rm(token_id: str) -> None:
    """Withdraw a token, at once."""
    # The user may have pasted the token itself, so the error does not repeat the argument.
    if not re.fullmatch("[0-9a-f]{12}", token_id):
        raise UsageError("give the token's id, of 12 characters; `lidc token ls` lists them")
    in_session(lambda session: session.call(tokens.WITHDRAW, OfToken(token_id)), _role())
    show(f"Withdrew the token {token_id}.")


@click.command()
@click.option("--no-browser", is_flag=True, help="Only print the link.")
@dir_option
def dashboard(no_browser: bool) -> None:
    """Open the agent's live page, and print its link. That works once, within five minutes."""
    is_admin = _role() == "agent"
    made = _mint(NewToken(DASHBOARD_S, admin=is_admin, note="dashboard", for_link=True))
    show(link := f"{made.url}/#sign-in={made.secret}")
    # Without a display, a text browser would take over the terminal and use up the one-time link.
    has_screen = sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"} & set(os.environ)
    parts = urlsplit(made.url)
    local = is_loopback(parts.hostname or "")
    # The agent is on another machine, so whatever listens on that port here must not be given the link.
    if not no_browser and has_screen and (is_admin or not local):
        import webbrowser

        if webbrowser.open(link):
            return
    tell("Open this link in a browser. It works once, within five minutes.")
    if local:
        tell(
            f"If the agent is on another machine, first run: ssh -L {parts.port}:{parts.netloc} THAT-MACHINE"
        )
