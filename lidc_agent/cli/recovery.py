"""`lidc backup`, `lidc restore` and `lidc retire`."""

import shlex
import time
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

import click

from lidc_agent.admin import backups, retirement
from lidc_agent.admin import restore as folder_restore
from lidc_agent.cli.connect import chosen_folder, in_session, reload_agent
from lidc_agent.cli.output import dir_option, show, tell
from lidc_agent.client.session import START_WAIT_S, Session
from lidc_agent.errors import LidcError, Unreachable, UsageError
from lidc_agent.folder.layout import Folder
from lidc_agent.host.clock import Host
from lidc_agent.protocol.admin import DIAL_BACK
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.identity import Principal
from lidc_agent.units import format_size

NAMED_DATASETS = 10


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@dir_option
def backup(file: Path) -> None:
    """Write this agent's keys, settings, jobs and datasets to one file. The agent may be running."""
    folder = chosen_folder()
    folder.require_agent()
    if not file.parent.is_dir():
        raise LidcError(f"there is no folder {file.parent}")
    made = backups.back_up(folder, file)
    show(f"Wrote {format_size(made.path.stat().st_size)} to {made.path}.")
    if made.removed:
        tell(f"Files that their owners removed meanwhile, and that it therefore lacks: {made.removed:,}.")
    tell("It holds this cluster's private keys, so keep it where only you can read it.")
    problems = []
    if made.lacking:
        problems.append(
            f"the backup has all that is sound, but lacks {made.lacking:,} of the lake's files, "
            f"which are damaged or missing. {_mending(made.damaged_datasets)}"
        )
    if made.kept_because:
        problems.append(
            f"{file} was left as it is, because {made.kept_because}. "
            f"`lidc restore {shlex.quote(str(file))}` goes back to it; if you no longer need it, remove it"
        )
    if problems:
        raise LidcError(". ".join(problems))


def _mending(datasets: list[str]) -> str:
    more = f" and {len(datasets) - NAMED_DATASETS:,} more" if len(datasets) > NAMED_DATASETS else ""
    return (
        f"They belong to {', '.join(datasets[:NAMED_DATASETS]) or 'the inputs of unfinished jobs'}{more}. "
        "The owner can put a dataset again, run a job again, or give either up with `lidc data rm`"
    )


@click.command()
@click.argument("file", required=False, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--empty", is_flag=True, help="With no backup: replace a damaged or lost database with an empty one."
)
@dir_option
def restore(file: Path | None, empty: bool) -> None:
    """Bring an agent back from a backup: in a new folder, or in its own, where it may be running.

    Its unfinished jobs are looked for at their runners, and otherwise placed again.
    """
    if empty == bool(file):
        raise UsageError("name the backup's FILE, or give --empty if there is no backup, but not both")
    if file:
        _restore_backup(chosen_folder(), file)
    else:
        _restore_empty(chosen_folder())


def _restore_backup(folder: Folder, file: Path) -> None:
    runs_here = folder.settings_path.exists() and folder.agent_is_running()
    with nullcontext() if runs_here else folder.lock_out_other_machines():
        staged = folder_restore.stage_restore(folder, file)
    if running := folder.agent_is_running():
        with suppress(Unreachable):  # The agent may stop before it has answered.
            reload_agent(folder)
        began = time.monotonic()
        while folder_restore.is_staged(folder) and folder.agent_is_running():
            if time.monotonic() - began > START_WAIT_S:
                raise LidcError(
                    "the agent has not loaded the backup yet; restart the agent to finish the restore"
                )
            time.sleep(0.05)
    if folder_restore.is_staged(folder):
        running = False
        with folder.lock():
            folder_restore.finish_restore(folder, Host())
    show(f"Restored {folder.keystore.identity('agent').principal} in {folder.root}.")
    if not staged.fresh:
        tell("The keys, settings, apps and policies here were left as they are.")
    else:
        tell("Revocations made since the backup come back from peers; with no peer, make them again.")
        tell("Datasets are shared as in the backup, so ask their owners to look at `lidc data ls`.")
    if staged.kept_from_lake:
        tell(
            f"{file} is damaged or incomplete. The lake's own good copies were kept for "
            f"{staged.kept_from_lake:,} of its files; take a new backup."
        )
    if not running:
        tell(f"Next: `lidc agent`. On another machine, first check `listen` in {folder.settings_path}.")
    if staged.damaged_datasets:
        raise LidcError(
            f"all that is sound was restored, but some files are damaged or missing in {file}, "
            f"and the lake has no good copy. {_mending(staged.damaged_datasets)}"
        )


def _restore_empty(folder: Folder) -> None:
    folder.require_agent()
    with folder.lock():
        folder_restore.stage_empty(folder)
        folder_restore.finish_restore(folder, Host())
    show(f"{folder.keystore.identity('agent').principal} has an empty database in {folder.state}.")
    tell(
        "What was left of the old one is kept beside it. The keys, settings, apps and policies are as they were."
    )
    if (aside := folder.lake / folder_restore.SET_ASIDE).exists():
        tell(f"The lake's files have lost their names, and are kept in {aside} until you remove them.")
    tell("Revocations come back from peers; with no peer, make them again.")
    tell("Next: `lidc agent`. If `lidc peers` then stays empty, join again with a new invitation.")


@click.command()
@click.argument("clusters", metavar="CLUSTER...", nargs=-1, required=True)
@dir_option
def retire(clusters: tuple[str, ...]) -> None:
    """Take over the jobs of one of our clusters that is lost for good. This cannot be undone.

    Run it at that cluster's standby. If the lost one ever comes back, it takes and grants no job.
    """
    folder, host = chosen_folder(), Host()
    folder.require_agent()
    lost = dict(retirement.lost_cluster(folder, name, host, clusters) for name in clusters)
    if not folder.agent_is_running():
        raise LidcError("the agent here must be running to take jobs over; start it with `lidc agent`")
    for cluster in lost:
        if in_session(partial(_answers, cluster=cluster), "agent"):
            raise LidcError(
                f"{cluster} is answering, so it is not lost; to give it up, run `lidc leave` there"
            )
    for cluster, copies in lost.items():
        retirement.retire(folder, cluster, host)
        show(
            f"Retired {cluster}. Its jobs are now here: {copies:,} from copies, and any that runners still have."
        )
    reload_agent(folder)


async def _answers(session: Session, cluster: Principal) -> bool:
    with suppress(LidcError):
        await session.call_peer(cluster, DIAL_BACK, Nothing())
        return True
    return False
