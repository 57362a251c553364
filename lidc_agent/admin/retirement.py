"""`lidc retire`: this cluster takes over the jobs of one of ours that is lost for good."""

from collections.abc import Collection
from contextlib import closing

from lidc_agent.admin import store
from lidc_agent.admin.keys import issuer_of, keep_record
from lidc_agent.admin.membership import stored_view
from lidc_agent.errors import LidcError, suggestion
from lidc_agent.folder.layout import Folder
from lidc_agent.host.clock import Host
from lidc_agent.overlay.records import succeed
from lidc_agent.protocol.identity import Principal, check_label


def lost_cluster(
    folder: Folder, name: str, host: Host, together: Collection[str] = ()
) -> tuple[Principal, int]:
    """Return the named cluster, and how many of its jobs have a copy here. Raises unless it can be retired here."""
    view = stored_view(folder, host)
    me = view.me
    lost = Principal(view.org, "agent", check_label(name.removeprefix(f"{view.org.name}/"), "a cluster"))
    if lost == me:
        raise LidcError(f"{lost} is this very cluster; run this at the one that is to take its jobs over")
    for cluster in (me, lost):
        if retirement := view.successions.retirement(cluster):
            raise LidcError(f"nothing more can be done for {cluster}: {retirement}")
    with closing(folder.database()) as database:
        copies = store.count_standby_copies(database, lost)
    if lost not in view.clusters and not copies:
        ours = sorted(peer.name for peer in view.clusters if peer.org == view.org)
        raise LidcError(
            f"there is no cluster {lost}; ours are {', '.join(ours)}.{suggestion(lost.name, ours)}"
        )
    named = view.clusters[lost].profile.standby if lost in view.clusters else None
    standby = Principal(view.org, "agent", named or me.name)
    if (
        standby != me
        and {standby.name, str(standby)}.isdisjoint(together)
        and standby in view.clusters
        and not view.has_gone(standby)
    ):
        raise LidcError(
            f"the copies of the jobs of {lost} are at {standby}, so run this there; "
            f"if that is lost too, give both: `lidc retire {standby.name} {lost.name}`"
        )
    issuer_of(folder, view)
    return lost, copies


def retire(folder: Folder, lost: Principal, host: Host) -> None:
    view = stored_view(folder, host)
    after = max(view.successions.charge(cluster).epoch for cluster in (lost, view.me))
    keep_record(folder, view, succeed(issuer_of(folder, view), lost, after, host.now()), host)
