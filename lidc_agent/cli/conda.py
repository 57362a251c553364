"""`lidc conda`. `lidc exec --conda` does all this by itself; these are for HTTP callers, and for a fresh solve."""

import asyncio

import click

from lidc_agent.cli.connect import in_session
from lidc_agent.cli.output import dir_option, json_option, show, show_json
from lidc_agent.cli.progress import Terminal
from lidc_agent.client.conda import environments
from lidc_agent.protocol.conda import PLATFORMS
from lidc_agent.protocol.data import DataName

_sources = click.argument("sources", metavar="SPEC|FILE...", nargs=-1, required=True)
_gpu = click.option(
    "--gpu", "has_gpu", is_flag=True, help="Solve it for a machine with a GPU, as `exec --gpu` does."
)
_refresh = click.option(
    "--refresh", is_flag=True, help="Solve it anew. Later jobs with it get the new versions."
)


@click.group()
def conda() -> None:
    """Conda environments. Give packages such as samtools=1.21, an environment.yml, or a lock."""


@conda.command()
@_sources
@click.option("--platform", type=click.Choice(PLATFORMS), help=f"Default: {PLATFORMS[0]}.")
@_gpu
@_refresh
def lock(sources: tuple[str, ...], platform: str | None, has_gpu: bool, refresh: bool) -> None:
    """Print an environment's lock. It needs no agent."""
    click.echo(
        asyncio.run(environments.lock_of(sources, platform, has_gpu, refresh, Terminal())).text, nl=False
    )


@conda.command()
@_sources
@click.option("--platform", type=click.Choice(PLATFORMS), help="Default: that of most clusters.")
@_gpu
@_refresh
@click.option(
    "--under", metavar="ORG/PATH", help="Keep it there, and not among your uploads, which may expire."
)
@json_option
@dir_option
def put(
    sources: tuple[str, ...],
    platform: str | None,
    has_gpu: bool,
    refresh: bool,
    under: str | None,
    as_json: bool,
) -> None:
    """Put an environment in the lake, and print the name by which jobs can use it."""
    folder = None if under is None else DataName.parse(under)
    found = in_session(lambda session: environments.put(session, sources, platform, has_gpu, folder, refresh))
    if as_json:
        show_json({"name": found.name, "platform": found.platform, "lock": found.lock})
    else:
        show(found.name)
