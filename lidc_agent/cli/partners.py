"""`lidc allow` and `lidc deny`."""

import asyncio
import time

import click

from lidc_agent.admin import partners
from lidc_agent.admin.membership import stored_view
from lidc_agent.admin.policy_check import unknown_names
from lidc_agent.cli.connect import chosen_folder, reload_agent
from lidc_agent.cli.output import dir_option, show, tell
from lidc_agent.errors import UsageError
from lidc_agent.folder.backend import isolation_in_force, make_backend
from lidc_agent.folder.layout import Folder
from lidc_agent.host.clock import Host
from lidc_agent.host.retry import retrying
from lidc_agent.matching.policyfile import read_fingerprint, read_policy
from lidc_agent.overlay.view import View
from lidc_agent.protocol.identity import Org
from lidc_agent.protocol.terms import ANY_APP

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
    "--add-app", "added", metavar="APP", multiple=True, help="Accept this app too, such as `command`."
)
@click.option(
    "--cpu", type=click.IntRange(1, 2**31), metavar="N", help="Let their jobs hold this many CPUs at once."
)
@dir_option
def allow(
    org: str,
    key: str | None,
    send: bool,
    accept: bool,
    apps: tuple[str, ...],
    added: tuple[str, ...],
    cpu: int | None,
) -> None:
    """Pin a member's key, and let jobs go both ways. Its admin must allow our org too.

    With USER@ORG, lift `lidc deny USER@ORG`.
    """
    if "@" in org:
        _set_barred(org, barred=False, has_options=bool(key or send or accept or apps or added or cpu))
        return
    names = tuple(name for listed in apps for name in listed.replace(",", " ").split())
    allowance = partners.Allowance(
        send or not accept,
        accept or not send,
        names if apps else None,
        cpu,
        added,
        not (send or accept) and bool(added),
    )
    if not allowance.accept and (apps or added or cpu):
        raise UsageError("--apps and --cpu limit what we accept, so they cannot go with --send alone")
    folder = chosen_folder()
    found, view = _member(folder, org, key and read_fingerprint(key))
    kept_in = partners.allow(folder, found, allowance)
    partners.audit(folder, Host(), "allowed", found.name, "the admin")
    reload_agent(folder)
    opened, publisher = partners.in_force(folder, found, Host())
    show(f"{found.name} has the key {found.key}")
    show(f"It was {view.standing_of(found)}.")
    show(f"Our jobs {'may' if opened.send else 'may not'} go to {found.name}.")
    if opened.accept:
        limit = opened.accept.quota.cpu
        allowed = (ANY_APP,) if opened.accept.gate.apps is None else opened.accept.gate.apps
        which = ", ".join(app for app in allowed if app != ANY_APP) or "no app"
        if ANY_APP in allowed:
            which = f"{which} and the installed apps" if len(allowed) > 1 else "any app but their own code"
        cpus = "any number of CPUs" if limit is None else f"up to {limit} CPU{'' if limit == 1 else 's'}"
        show(f"Its users may run {which} here, on {cpus}.")
        tell(f"Isolation: {isolation_in_force(folder, make_backend(folder)).text}.")
    else:
        show("Its users may run nothing here.")
    tell(f"The terms are in {(path := partners.policy_path(folder, found.name))}.")
    for warning in unknown_names(folder, {path: read_policy(path, view.org)}) if apps else ():
        tell(f"warning: {warning}")
    if publisher:
        tell(f"Our partners, and whether jobs go to them, are published by {publisher}; change those there.")
    if kept_in:
        tell(
            f"The rules of the closed direction are kept in {kept_in}, and come back when it is opened again."
        )
    if not key and view.org not in view.members[found]:
        tell(f"We did not introduce {found.name} ourselves: check that key with its admin.")


def _set_barred(user: str, barred: bool, has_options: bool) -> None:
    if has_options:
        raise UsageError("those options are for a whole org, and not for one user")
    folder = chosen_folder()
    folder.require_agent()
    done = partners.set_barred(folder, user, barred, "the admin", Host())
    reload_agent(folder)
    show(done)


def _member(folder: Folder, name: str, key: str | None) -> tuple[Org, View]:
    deadline = time.monotonic() + NEWS_PATIENCE_S

    async def find() -> tuple[Org, View]:
        view = stored_view(folder, Host())
        return partners.find_org(folder, view, name, key), view

    def give_up() -> bool:
        return not folder.agent_is_running() or time.monotonic() > deadline

    return asyncio.run(
        retrying(Host().random, partners.UnknownOrg, longest_pause_s=0.1, give_up=give_up)(find)
    )


@click.command()
@click.argument("org")
@click.option("--block", is_flag=True, help="Also stop its running jobs, and refuse its links and calls.")
@click.option("--key", metavar="FINGERPRINT", help="With --block: which, if two orgs have that name.")
@dir_option
def deny(org: str, block: bool, key: str | None) -> None:
    """Stop new jobs in both directions with an org or, with USER@ORG, bar one user from this cluster.

    Their jobs that are queued here are handed back. `lidc allow` undoes it.
    """
    if "@" in org:
        _set_barred(org, barred=True, has_options=bool(block or key))
        tell(f"Jobs that are running go on; `lidc cancel --here --user {org}` ends them.")
        return
    folder = chosen_folder()
    folder.require_agent()
    if key and not block:
        raise UsageError("--key goes with --block; only the org whose key is pinned has terms to take away")
    if block:
        found, _ = _member(folder, org, key and read_fingerprint(key))
        partners.set_blocked(folder, found, True)
        partners.audit(folder, Host(), "denied", found.name, "the admin, with --block")
        reload_agent(folder)
        show(f"Blocked {found.name}, whose key is {found.key}.")
        tell(f"Its jobs here are stopped, and its calls refused; `lidc allow {found.name}` undoes that.")
        return
    try:
        aside = partners.deny_org(folder, org, "the admin", Host())
    finally:
        reload_agent(folder)
    if aside is None:
        show(f"{org} was not allowed before, so nothing has changed.")
        return
    show(f"No new job goes to {org}, or comes from it.")
    tell(f"Its queued jobs are handed back. Running ones go on; `lidc cancel --here --org {org}` ends them.")
    tell(f"Its terms are kept in {aside}; `lidc allow {org}` brings them back.")
