"""`lidc backup`, `lidc restore` and `lidc retire`."""

import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import click

from lidc_agent.agent import backups, retiring
from lidc_agent.cli.connect import chosen_folder, in_session, reload_agent
from lidc_agent.cli.output import dir_option, show, tell
from lidc_agent.client.session import START_WAIT_S, Session
from lidc_agent.errors import LidcError, Unreachable
from lidc_agent.host.clock import Host
from lidc_agent.protocol.admin import DIAL_BACK
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.identity import Principal
from lidc_agent.units import format_size


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@dir_option
def backup(file: Path) -> None:
    """Write this agent's keys, settings, jobs and datasets to one file. The agent may be running."""
    folder = chosen_folder()
    folder.require_agent()
    if not file.parent.is_dir():
        raise LidcError(f"there is no folder {file.parent}")
    gone = backups.back_up(folder, file)
    show(f"Wrote {format_size(file.stat().st_size)} to {file}.")
    if gone:
        tell(f"{gone:,} of the lake's files were missing, or were removed meanwhile.")
    tell("It holds this cluster's private keys, so keep it where only you can read it.")


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@dir_option
def restore(file: Path) -> None:
    """Bring an agent back from a backup: in a new folder, or in its own, where it may be running.

    Its unfinished jobs are looked for at their runners, and otherwise placed again.
    """
    folder = chosen_folder()
    fresh = backups.stage_restore(folder, file)
    if running := folder.agent_is_running():
        with suppress(Unreachable):  # It may stop before its answer is out.
            reload_agent(folder)
        began = time.monotonic()
        while backups.is_staged(folder) and folder.agent_is_running():
            if time.monotonic() - began > START_WAIT_S:
                raise LidcError("the agent has not taken the backup up; restart it, and it will")
            time.sleep(0.05)
    if backups.is_staged(folder):
        running = False
        with folder.lock():
            backups.finish_restore(folder, Host())
    show(f"Restored {folder.keystore.identity('agent').principal} in {folder.root}.")
    if not fresh:
        tell("The keys, settings, apps and policies here were left as they are.")
    else:
        tell("Revocations made since the backup come back from peers; with no peer, make them again.")
    if not running:
        tell(f"Next: `lidc agent`. On another machine, first check `listen` in {folder.settings_path}.")


@click.command()
@click.argument("clusters", metavar="CLUSTER...", nargs=-1, required=True)
@dir_option
def retire(clusters: tuple[str, ...]) -> None:
    """Take over the jobs of one of our clusters that is lost for good. This cannot be undone.

    Run it at that cluster's standby. If the lost one ever comes back, it takes and grants no job.
    """
    folder, host = chosen_folder(), Host()
    folder.require_agent()
    lost = dict(retiring.lost_cluster(folder, name, host, clusters) for name in clusters)
    if not folder.agent_is_running():
        raise LidcError("the agent here must be running to take jobs over; start it with `lidc agent`")
    for cluster in lost:
        if in_session(partial(_answers, cluster=cluster), "agent"):
            raise LidcError(
                f"{cluster} is answering, so it is not lost; to give it up, run `lidc leave` there"
            )
    for cluster, copies in lost.items():
        retiring.retire(folder, cluster, host)
        show(
            f"Retired {cluster}. Its jobs are now here: {copies:,} from copies, and any that runners still have."
        )
    reload_agent(folder)


async def _answers(session: Session, cluster: Principal) -> bool:
    with suppress(LidcError):
        await session.call_peer(cluster, DIAL_BACK, Nothing())
        return True
    return False
