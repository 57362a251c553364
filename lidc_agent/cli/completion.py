"""`lidc completion`, and the words that only a running agent knows: apps, their parameters, and job ids."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

import click
from click.shell_completion import CompletionItem, get_completion_class

from lidc_agent.cli.output import plain
from lidc_agent.client.apps import offered
from lidc_agent.client.jobs import queries
from lidc_agent.client.session import Session
from lidc_agent.errors import LidcError
from lidc_agent.folder.layout import Folder
from lidc_agent.protocol import jobs
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.offer import Offer
from lidc_agent.protocol.overview import OVERVIEW
from lidc_agent.protocol.request import has_prefix

A = TypeVar("A")

# Short, because the user has pressed tab and is waiting.
PATIENCE_S = 2.0
MOST_JOBS = 200
_STATES_FOR: dict[str, tuple[jobs.State, ...]] = {"cancel": ("Pending", "Running"), "retry": jobs.RETRIABLE}
# Patches for click's scripts: `KEY=` takes no space after it, and a file's name may follow it.
_AMENDMENTS = {
    "bash": {
        "complete -o nosort": "complete -o default -o nosort",
        "    return 0\n": "    [[ ${COMPREPLY[0]} == *= ]] && compopt -o nospace\n    return 0\n",
    },
    "zsh": {
        "_path_files -f": "compset -P '*='; _path_files -f",
        "completions_with_descriptions -U": 'completions_with_descriptions -U -S "${${response[2]:#*=}:+ }"',
    },
    "fish": {},
}


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the script that completes commands, options, apps, parameters and job ids.

    \b
    In ~/.bashrc:    eval "$(lidc completion bash)"
    In ~/.zshrc:     eval "$(lidc completion zsh)"
    For fish:        lidc completion fish > ~/.config/fish/completions/lidc.fish
    """
    kind = get_completion_class(shell)
    assert kind
    script = kind(click.get_current_context().find_root().command, {}, "lidc", "_LIDC_COMPLETE").source()
    for theirs, ours in _AMENDMENTS[shell].items():
        script = script.replace(theirs, ours)
    click.echo(script)


def job_ids(context: click.Context, param: click.Parameter, begun: str) -> list[CompletionItem]:
    """The newest jobs that the command applies to, and their batches. After `BATCH/`, its samples."""
    states = _STATES_FOR.get(context.info_name or "", ())
    batch, slash, _ = begun.partition("/")

    async def look(session: Session) -> dict[str, str]:
        wanted = jobs.JobFilter(states, batch=await queries.resolve(session, batch) if slash else None)
        found = (await queries.all_jobs(session, wanted, None if slash else MOST_JOBS, False))[::-1]
        if slash:
            return {f"{batch}/{job.sample}": job.state for job in found}
        batches = {job.batch: f"{job.name or job.app}, a batch" for job in found if job.batch}
        return {job.id: f"{job.name or job.app}, {job.state}" for job in found} | batches

    return [
        CompletionItem(word, help=plain(meaning))
        for word, meaning in (_ask(context, look) or {}).items()
        if has_prefix(word, begun)
    ]


def app_names(context: click.Context, param: click.Parameter, begun: str) -> list[CompletionItem]:
    found = {offer.name: offer for offer in _offers(context) if offer.name.lower().startswith(begun.lower())}
    return [CompletionItem(name, help=plain(found[name].description[:80])) for name in sorted(found)]


def parameters(context: click.Context, param: click.Parameter, begun: str) -> list[CompletionItem]:
    given = context.params.get("params") or ()
    if "=" in begun or "=" in given[-1:]:  # bash splits words at '='.
        return [CompletionItem(begun, type="file")]
    app = str(context.params.get("app")).partition("@")[0].lower()
    found = {
        key: one
        for offer in _offers(context)
        if offer.name.lower() == app
        for key, one in offer.params.items()
    }
    return [
        CompletionItem(f"{key}=", help=plain((one.help or one.type)[:80]))
        for key, one in found.items()
        if key.startswith(begun)
    ]


def _offers(context: click.Context) -> list[Offer]:
    seen = _ask(context, lambda session: session.call(OVERVIEW, Nothing()))
    return [offer for offer, _ in offered(seen)] if seen else []


def _ask(context: click.Context, work: Callable[[Session], Awaitable[A]]) -> A | None:
    async def ask(folder: Folder) -> A:
        session = Session.of(folder)
        try:
            return await asyncio.wait_for(work(session), PATIENCE_S)
        finally:
            await session.close()

    with suppress(LidcError, OSError):
        folder = Folder(context.meta.get("dir"))
        if folder.agents or folder.agent_is_running():
            return asyncio.run(ask(folder))
    return None
