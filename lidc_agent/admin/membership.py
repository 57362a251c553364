"""`lidc invite` and `lidc join`. They work on the folder, whether or not its agent is running."""

from contextlib import closing
from itertools import filterfalse

from lidc_agent.admin import init
from lidc_agent.errors import LidcError
from lidc_agent.folder.layout import Folder
from lidc_agent.folder.profile import addresses_of
from lidc_agent.host.audit import Audit
from lidc_agent.host.clock import Host
from lidc_agent.net.address import is_on_ndn
from lidc_agent.net.face import Network
from lidc_agent.overlay import joining
from lidc_agent.overlay.store import RecordStore
from lidc_agent.overlay.view import View
from lidc_agent.protocol.identity import Principal, check_label, check_not_guest
from lidc_agent.trust.invitations import Invitation, Invitations, InvitationToken, Kind
from lidc_agent.units import format_duration


def stored_view(folder: Folder, host: Host) -> View:
    with closing(folder.database()) as database:
        view = View(folder.keystore.identity("agent").principal, host)
        RecordStore(database, host).load(view, host.now())
        return view


def invite(folder: Folder, kind: Kind, name: str | None, valid_s: int, host: Host) -> InvitationToken:
    folder.require_agent()
    me = folder.keystore.identity("agent")
    addresses = addresses_of(folder)
    if kind == "user":  # A user's program has no name that NFD could answer to.
        addresses = tuple(filterfalse(is_on_ndn, addresses))
    if not addresses:
        raise LidcError(
            f"{me.principal} only dials out, so nobody could reach it to join; invite from another agent"
        )
    if name is not None:
        check_label(name, f"a {kind}")
        check_not_guest(Principal(me.principal.org, "user" if kind == "user" else "agent", name))
        if not folder.keystore.has("issuer"):
            raise LidcError(
                f"{me.principal} has no issuing key; invite from another of {me.principal.org.name}'s agents"
            )
    if kind == "cluster" and name:
        wanted = Principal(me.principal.org, "agent", name)
        known = (view := stored_view(folder, host)).clusters.get(wanted)
        if view.successions.retirement(wanted):
            raise LidcError(
                f"{wanted} was retired, and its jobs keep its name; choose another for the new cluster"
            )
        if wanted == me.principal or (known and not (known.profile.left or known.barred)):
            raise LidcError(f"{wanted} exists already; choose another name for the new cluster")
    with closing(folder.database()) as database:
        if kind != "user" and database.counter("leaving"):
            raise LidcError(
                f"{me.principal} is leaving the overlay; invite from another agent, or run `lidc leave --stay` first"
            )
        if kind != "user" and RecordStore(database, host).left:
            RecordStore(database, host).set_left(False)
        Audit(database, host).record(
            "invited", f"{kind} {name}" if name else "an org", f"for {format_duration(valid_s)}"
        )
        return Invitations(database, host).create(
            Invitation(kind, int(host.now()) + valid_s, name), me, addresses
        )


async def join(
    folder: Folder, token: InvitationToken, user: str, choices: init.Choices, network: Network, host: Host
) -> Principal:
    """Return the agent that invited us. If this is cut off, it can be run again with the same token."""
    if token.kind == "org":
        if not folder.settings_path.exists():
            raise LidcError(
                f"this token invites a whole org, and {folder.root} has none; run `lidc init --org ORG --cluster NAME` "
                "and join again, or to be a user of the inviter's org, ask for a token from `lidc invite --user NAME`"
            )
        folder.require_agent()
        folder.database().close()  # Refuse now, before the one-time token is used up.
    resumed = token.kind == "cluster" and folder.settings_path.exists() and folder.keystore.has("agent")
    if token.kind != "org" and not resumed:
        init.check_unused(folder)
    settings = choices.settings_text()
    async with joining.inviter(token, network, host) as greeted:
        inviter = greeted.listener.principal
        if resumed and (
            folder.keystore.identity("agent").principal.org != inviter.org or not _unlinked(folder, host)
        ):
            init.check_unused(folder)
        await joining.redeem(token, greeted, folder.keystore, user, host)
        if token.kind == "user":
            init.write_user_settings(folder, token.addresses)
            return inviter
        if not folder.settings_path.exists():
            init.write_cluster_settings(folder, settings)
        with closing(folder.database()) as database:
            await joining.exchange_records(
                greeted, folder.keystore.credential("agent"), RecordStore(database, host), host
            )
        return inviter


def _unlinked(folder: Folder, host: Host) -> bool:
    """A cluster of the inviter's org that knows no other: its join was cut off, or it has left."""
    return len(stored_view(folder, host).clusters) <= 1
