"""`lidc init` and `lidc agent`."""

import asyncio

import click

from lidc_agent.cli.connect import chosen_folder
from lidc_agent.cli.output import dir_option, stacked, tell
from lidc_agent.errors import UsageError
from lidc_agent.folder.layout import Folder
from lidc_agent.host.clock import Host

cluster_options = stacked(
    click.option("--listen", metavar="HOST:PORT", help="Default: every address, on a free port."),
    click.option("--cpu", type=click.IntRange(0, 2**20), metavar="N", help="CPUs to offer. Default: all."),
    click.option("--mem", metavar="SIZE", help="Memory to offer, such as 64GiB. Default: all."),
    click.option(
        "--backend",
        type=click.Choice(["local", "kubernetes", "slurm"], case_sensitive=False),
        default="local",
        help="What runs the jobs.",
    ),
    click.option(
        "--isolation",
        type=click.Choice(["auto", "bubblewrap", "none"], case_sensitive=False),
        help="How jobs are kept from the keys and each other. Default: auto, the best that works.",
    ),
    click.option("--sandbox", is_flag=True, help="The same as --isolation bubblewrap."),
    click.option("--nfd", metavar="SOCKET", help="The site's NFD, to attach to: a path, or HOST:PORT."),
)


@click.command()
@click.option("--org", required=True, help="The organization's name, such as uni-a.")
@click.option("--cluster", required=True, help="This cluster's name, such as hpc.")
@cluster_options
@dir_option
def init(
    org: str,
    cluster: str,
    listen: str | None,
    cpu: int | None,
    mem: str | None,
    backend: str,
    isolation: str | None,
    sandbox: bool,
    nfd: str | None,
) -> None:
    """Set up a new org: its keys, its first cluster, and you as its first user.

    For a further cluster of the same org, use `lidc invite --cluster` and `lidc join`.
    """
    from lidc_agent.admin.init import Choices, account_name, create_org

    folder = chosen_folder()
    choices = Choices(listen, cpu, mem, backend, chosen_isolation(isolation, sandbox), nfd)
    create_org(folder, org, cluster, account_name(), choices, Host())
    finish_cluster(folder)


def chosen_isolation(isolation: str | None, sandbox: bool) -> str:
    if sandbox and isolation not in (None, "bubblewrap"):
        raise UsageError(
            f"--sandbox means --isolation bubblewrap, so it cannot go with --isolation {isolation}"
        )
    return "bubblewrap" if sandbox else isolation or "auto"


def finish_cluster(folder: Folder) -> None:
    from lidc_agent.admin.init import enable_shipped_apps
    from lidc_agent.folder.backend import make_backend

    me = folder.keystore.identity("agent").principal
    backend = make_backend(folder)
    enabled = enable_shipped_apps(folder, backend.why_not)
    tell(f"Set up {me} in {folder.root}, with the user {folder.keystore.identity('user').principal}.")
    tell(f"Key of {me.org.name}: {me.org.key}")
    tell(f"Isolation: {backend.isolation().text}.")
    tell(f"Apps: {', '.join(name for name, cause in enabled.items() if not cause) or 'none'}.")
    for name, cause in enabled.items():
        if cause:
            tell(f"Not enabled: {name} ({cause}).")
    tell(f"Next: `lidc doctor` checks the set-up, and `lidc agent` will listen on {folder.settings.listen}.")


@click.command()
@click.option("-v", "--verbose", is_flag=True, help="Also log failed dials and dropped records.")
@click.option("--log-format", type=click.Choice(["text", "json"]), default="text", help="Default: text.")
@dir_option
def agent(verbose: bool, log_format: str) -> None:
    """Run the agent in the foreground. SIGTERM or Ctrl-C stops it, and leaves its jobs running."""
    folder = chosen_folder()
    folder.require_agent()
    with folder.lock():
        from lidc_agent.agent.process import serve
        from lidc_agent.cli.log_format import start_logging

        start_logging(log_format, verbose)
        asyncio.run(serve(folder))
