"""Submits a command as one job, or plans it as a batch."""

import asyncio
import os
from collections.abc import Callable, Sequence
from hashlib import sha256
from pathlib import Path

from msgspec.structs import replace

from lidc_agent.apps.user_command import how_to_offer_commands
from lidc_agent.client.batches.plan import Batch, plan_samples
from lidc_agent.client.commands.command import Command
from lidc_agent.client.commands.samples import Sweeps, command_samples
from lidc_agent.client.jobs import submission
from lidc_agent.client.samples.sample import Sample
from lidc_agent.client.session import Session
from lidc_agent.errors import ManyLines
from lidc_agent.protocol import jobs
from lidc_agent.protocol.jobs import DryRun, Status
from lidc_agent.protocol.lake import Selection
from lidc_agent.protocol.offer import Offer
from lidc_agent.protocol.request import Request
from lidc_agent.rpc.caller import Refused

# Only an admin can remove these, so a job that meets one at every cluster is refused, and not left to wait.
_NOT_ALLOWED = ("closed", "app", "code")
_LASTING = (*_NOT_ALLOWED, "feature", "isolation")


async def submit(
    session: Session, request: Request, command: Command, selection: Selection, out: Path | None = None
) -> Status:
    """With `out`, refuse now if an output that is named would replace a file of the user's there."""
    params = await asyncio.to_thread(command.params, {}, session.display.note)
    request = replace(request, params=request.params | params)
    await _check_allowed(session, request)
    return await submission.submit(session, request, selection, out)


async def plan(
    session: Session,
    request: Request,
    command: Command,
    each: Sequence[str],
    columns: Sequence[str],
    sweeps: Sweeps,
    selection: Selection,
) -> Batch:
    def read(offer: Offer, warn: Callable[[str], None]) -> list[Sample]:
        return command_samples(command, each, columns, sweeps, warn)

    series = sha256(ascii((request.app, os.getcwd(), command.texts, each, sorted(sweeps))).encode()).digest()
    await _check_allowed(session, replace(request, params=request.params | {"image": (command.image or "",)}))
    return await plan_samples(session, request, lambda offers: series, read, selection)


async def _check_allowed(session: Session, request: Request) -> None:
    trial = Request(request.app, request.version, {"arg": ("true",)}, needs=request.features)
    advice = how_to_offer_commands(session.me.principal.org.name)
    try:
        await session.call_shared(jobs.OFFERS, jobs.AppQuery(request.app))
    except Refused:
        raise ManyLines(["no cluster offers the app `command`", *advice]) from None
    verdicts = (await session.call(jobs.DRY_RUN, DryRun(trial))).clusters
    if verdicts and all(verdict.cause in _LASTING for verdict in verdicts):
        lines = [f"{verdict.cluster}: {verdict.text}" for verdict in verdicts[:10]]
        if all(verdict.cause in _NOT_ALLOWED for verdict in verdicts):
            lines += advice
        raise ManyLines(["no cluster would run this command", *lines])
