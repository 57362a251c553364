"""`lidc allow`, `lidc deny` and `lidc policy`."""

import sys
import time

import click

from lidc_agent import classad
from lidc_agent.agent import partners
from lidc_agent.agent.membership import stored_view
from lidc_agent.agent.watched import toml_files
from lidc_agent.cli.connect import chosen_folder, reload_agent
from lidc_agent.cli.output import dir_option, json_option, show, show_json, tell
from lidc_agent.cli.submit import split_pair
from lidc_agent.errors import LidcError, UsageError
from lidc_agent.folder.layout import Folder
from lidc_agent.host.clock import Host
from lidc_agent.matching.policy import read_fingerprint, read_policy
from lidc_agent.overlay.view import View
from lidc_agent.protocol.identity import Org

# News of an org that joined a moment ago may still be on its way.
NEWS_PATIENCE_S = 2.0


@click.command()
@click.argument("org")
@click.option(
    "--key", metavar="FINGERPRINT", help="Its key as its own `lidc info` prints it, to check against."
)
@click.option("--send", is_flag=True, help="Only send our jobs there.")
@click.option("--accept", is_flag=True, help="Only accept their jobs here.")
@click.option("--apps", metavar="A,B", multiple=True, help="Accept only these apps.")
@click.option(
    "--cpu", type=click.IntRange(1, 2**31), metavar="N", help="Let their jobs hold this many CPUs at once."
)
@dir_option
def allow(
    org: str, key: str | None, send: bool, accept: bool, apps: tuple[str, ...], cpu: int | None
) -> None:
    """Pin a member's key, and let jobs go both ways. Its admin must allow our org too."""
    names = tuple(name for listed in apps for name in listed.replace(",", " ").split())
    opening = partners.Opening(send or not accept, accept or not send, names if apps else None, cpu)
    if not opening.accept and (apps or cpu):
        raise UsageError("--apps and --cpu limit what we accept, so they cannot go with --send alone")
    folder = chosen_folder()
    found, view = _member(folder, org, key and read_fingerprint(key))
    opened, kept_in = partners.allow(folder, found, opening)
    reload_agent(folder)
    show(f"{found.name} has the key {found.key}")
    show(f"It was {view.standing_of(found)}.")
    show(f"Our jobs {'may' if opened.send else 'may not'} go to {found.name}.")
    if opened.accept:
        limit = opened.accept.quota.cpu
        which = (
            "any app but their own code"
            if opened.accept.apps is None
            else ", ".join(opened.accept.apps) or "no app"
        )
        show(
            f"Its users may run {which} here, on {'any number of' if limit is None else f'up to {limit}'} CPUs."
        )
    else:
        show("Its users may run nothing here.")
    tell(f"The terms are in {partners.policy_path(folder, found.name)}.")
    if kept_in:
        tell(
            f"The rules of the closed direction are kept in {kept_in}, and come back when it is opened again."
        )
    if not key and view.org not in view.members[found]:
        tell(f"We did not introduce {found.name} ourselves: check that key with its admin.")


def _member(folder: Folder, name: str, key: str | None) -> tuple[Org, View]:
    began = time.monotonic()
    while True:
        view = stored_view(folder, Host())
        try:
            return partners.find_org(folder, view, name, key), view
        except partners.UnknownOrg:
            if not folder.agent_is_running() or time.monotonic() - began > NEWS_PATIENCE_S:
                raise
            time.sleep(0.1)


@click.command()
@click.argument("org")
@dir_option
def deny(org: str) -> None:
    """Stop jobs in both directions with an org. Those already running go on to their end."""
    folder = chosen_folder()
    folder.require_agent()
    aside = partners.deny(folder, org)
    if aside is None:
        known = ", ".join(path.stem for path in toml_files(folder.policies)) or "none"
        if not any(member.name.lower() == org.lower() for member in stored_view(folder, Host()).members):
            raise LidcError(f"there is no org named {org!r}; the orgs that are allowed are: {known}")
        show(f"{org} was not allowed, and is not now.")
        return
    reload_agent(folder)
    show(f"No new job goes to {org}, or comes from it.")
    tell(f"Its terms are kept in {aside}; `lidc allow {org}` brings them back.")


@click.group()
def policy() -> None:
    """Check policies, and try expressions."""


@policy.command()
@json_option
@dir_option
def check(as_json: bool) -> None:
    """Read every file in policies/, and name each mistake by file and line."""
    folder, problems = chosen_folder(), []
    folder.require_agent()
    paths = toml_files(folder.policies)
    for path in paths:
        try:
            read_policy(path)
        except LidcError as error:
            problems.append(str(error))
    if as_json:
        show_json({"files": [str(path) for path in paths], "problems": problems})
    else:
        for line in problems or [f"No mistakes in {len(paths)} polic{'y' if len(paths) == 1 else 'ies'}."]:
            show(line)
    sys.exit(bool(problems))


@policy.command("eval", context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})
@click.argument("expr")
@click.option("--my", metavar="KEY=EXPR", multiple=True, help="An attribute of MY.")
@click.option("--target", metavar="KEY=EXPR", multiple=True, help="An attribute of TARGET.")
@json_option
@dir_option
def evaluate(expr: str, my: tuple[str, ...], target: tuple[str, ...], as_json: bool) -> None:
    """Evaluate a ClassAd expression. It needs no agent, and exits 0 for any value, `error` too."""
    value = classad.parse(expr).evaluate(_ad("--my", my), _ad("--target", target))
    if as_json:
        show_json(classad.to_json(value))
    else:
        show(classad.unparse(value))


def _ad(flag: str, pairs: tuple[str, ...]) -> classad.Ad:
    attributes = {}
    for key, text in map(split_pair, pairs):
        try:
            attributes[key.strip()] = classad.parse(text)
        except UsageError as error:
            raise UsageError(f"{flag} {key}: {error}") from None
    return classad.Ad(attributes)
