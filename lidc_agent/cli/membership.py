"""`lidc invite`, `lidc join` and `lidc leave`."""

import asyncio
import sys
import time
from contextlib import closing

import click

from lidc_agent.admin import init, membership
from lidc_agent.cli import setup
from lidc_agent.cli.connect import chosen_folder, in_session, reload_agent
from lidc_agent.cli.output import confirm, dir_option, show, tell
from lidc_agent.client.retry import retry_unreachable
from lidc_agent.client.session import Session
from lidc_agent.errors import LidcError, UsageError
from lidc_agent.host.clock import Host
from lidc_agent.net.address import is_path
from lidc_agent.net.sockets import LoginNetwork, TlsNetwork
from lidc_agent.overlay.store import RecordStore
from lidc_agent.protocol.admin import LEAVE, Leave
from lidc_agent.protocol.identity import Principal
from lidc_agent.trust.invitations import InvitationToken, Kind
from lidc_agent.units import format_duration, parse_duration

# The inviting agent may have been started a moment ago.
JOIN_PATIENCE_S = 4.0


@click.command()
@click.option("--cluster", metavar="NAME", help="Invite a new cluster of our own org.")
@click.option("--user", metavar="NAME", help="Invite a user of our own org.")
@click.option(
    "--expires", metavar="TIME", default="24h", show_default=True, help="How long the token is good."
)
@dir_option
def invite(cluster: str | None, user: str | None, expires: str) -> None:
    """Print a one-time token for another org, or for one of our own clusters or users.

    Whoever has the token can use it, so send it privately.
    """
    if cluster is not None and user is not None:
        raise UsageError("a token is for a cluster or for a user; give one of --cluster and --user")
    kind: Kind = "cluster" if cluster is not None else "user" if user is not None else "org"
    folder, valid_s = chosen_folder(), parse_duration(expires)
    token = membership.invite(folder, kind, user if cluster is None else cluster, valid_s, Host())
    reload_agent(folder)
    show(token.to_text())
    tell(
        f"Good once, for {format_duration(valid_s)}: they run `lidc join TOKEN`, while this agent is running "
        f"and reachable at {', '.join(token.addresses)}."
    )


@click.command()
@click.argument("token")
@setup.cluster_options
@dir_option
def join(
    token: str,
    listen: str | None,
    cpu: int | None,
    mem: str | None,
    backend: str,
    isolation: str | None,
    sandbox: bool,
    nfd: str | None,
) -> None:
    """Accept an invitation. With - as TOKEN, it is read from stdin.

    On a login node whose admin has enrolled your Unix group, TOKEN is the full path of the agent's socket.

    A token for an org needs `lidc init` first. One for a cluster or a user sets the folder up; a cluster takes
    the options of `lidc init`.
    """
    parsed, folder = _read_token(token), chosen_folder()
    choices = init.Choices(listen, cpu, mem, backend, setup.chosen_isolation(isolation, sandbox), nfd)
    if parsed.kind != "cluster" and choices != init.Choices():
        raise UsageError("those options are for a token that invites a cluster; edit lidc.toml instead")
    fresh = not folder.settings_path.exists()
    deadline = time.monotonic() + JOIN_PATIENCE_S

    async def ask() -> Principal:
        network = (
            LoginNetwork() if is_path(token) else TlsNetwork(nfd=nfd if fresh else folder.settings.ndn.nfd)
        )
        return await membership.join(folder, parsed, init.account_name(), choices, network, Host())

    inviter = asyncio.run(retry_unreachable(ask, lambda _: time.monotonic() <= deadline, 0.2, Host().random))
    if parsed.kind == "user":
        tell(f"You are {folder.keystore.identity('user').principal}. `lidc apps` lists what you can run.")
    elif fresh:
        setup.finish_cluster(folder)
    else:
        running = reload_agent(folder)
        tell(f"Joined the overlay through {inviter}, whose org's key is {inviter.org.key}.")
        steps = [] if running else ["`lidc agent`"]
        if parsed.kind == "org":
            steps.append(f"`lidc allow {inviter.org.name}`")
        if steps:
            tell(f"Next: {', then '.join(steps)}. No job passes between two orgs until both allow it.")


def _read_token(text: str) -> InvitationToken:
    if is_path(text):
        return InvitationToken.of_socket(text)
    return InvitationToken.parse(sys.stdin.read(4096) if text == "-" else text)


@click.command()
@click.option(
    "--now", is_flag=True, help="Cancel our unfinished jobs, and give the others back to their homes."
)
@click.option("--stay", is_flag=True, help="Call off a leave that is under way.")
@click.option("--yes", is_flag=True, help="Do not ask first.")
@dir_option
def leave(now: bool, stay: bool, yes: bool) -> None:
    """Take no new job, wait until those that run or were submitted here have ended, and leave the overlay.

    It goes on after Ctrl-C. Afterwards the agent serves our own users alone; coming back takes a new invitation.
    For maintenance, use `lidc pause`.
    """
    if now and stay:
        raise UsageError("give one of --now and --stay")
    chosen_folder().require_agent()
    if not (stay or yes) and sys.stdin.isatty() and sys.stderr.isatty():
        tell("To stop taking jobs for a while, use `lidc pause`.")
        confirm("This cluster leaves the overlay for good, and coming back takes a new invitation")

    async def see_through(session: Session) -> None:
        found, told = await session.call(LEAVE, Leave("stay" if stay else "now" if now else "drain")), 0
        while found.leaving:
            if found.jobs not in (0, told):
                tell(
                    f"Waiting for {found.jobs} job{'' if found.jobs == 1 else 's'}, such as {', '.join(found.first)}."
                )
            found, told = await session.call(LEAVE, Leave("watch")), found.jobs

    try:
        in_session(see_through, "agent")
    except KeyboardInterrupt:
        tell("The agent goes on leaving; `lidc leave --stay` calls that off.")
        raise
    with closing(chosen_folder().database()) as database:
        left = RecordStore(database, Host()).left
    if left and stay:
        raise LidcError("it is too late to stay: this cluster has left the overlay; ask for a new invitation")
    tell("Left the overlay." if left else "This cluster stays in the overlay.")
    sys.exit(not (left or stay))
