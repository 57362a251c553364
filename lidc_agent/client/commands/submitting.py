"""Submits a command as one job, or plans it as a batch."""

import asyncio
import dataclasses
import os
import posixpath
from collections.abc import Callable, Sequence
from hashlib import sha256
from pathlib import Path

from msgspec.structs import replace

from lidc_agent.apps.user_command import how_to_offer_commands
from lidc_agent.client.batches.each import lake_patterns_in
from lidc_agent.client.batches.plan import Batch, plan_samples
from lidc_agent.client.commands.command import Command
from lidc_agent.client.commands.samples import Sweeps, command_samples
from lidc_agent.client.jobs import submission
from lidc_agent.client.lake_patterns import fixed_folder, is_value_pattern, list_names, without_maker
from lidc_agent.client.samples.sample import Sample
from lidc_agent.client.session import Session
from lidc_agent.errors import ManyLines
from lidc_agent.protocol import conda, jobs
from lidc_agent.protocol.jobs import DryRun, Status
from lidc_agent.protocol.lake import Selection
from lidc_agent.protocol.offer import Offer
from lidc_agent.protocol.request import Request
from lidc_agent.rpc.caller import Refused

# Only an admin can remove these, so a job that meets one at every cluster is refused, and not left to wait.
_NOT_ALLOWED = ("closed", "app", "code")
_LASTING = (*_NOT_ALLOWED, "feature", "isolation")
# A program that submits many commands does not ask again for each.
_ALLOWED_FOR_S = 5


async def submit(
    session: Session, request: Request, command: Command, selection: Selection, out: Path | None = None
) -> Status:
    """With `out`, refuse now if an output that is named would replace a file of the user's there."""
    command = await _with_matches(session, command)
    params = await asyncio.to_thread(command.params, {}, session.display.note)
    request = replace(request, params=request.params | params)
    await check_allowed(session, request)
    request = await _with_conda(session, request, command)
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
    matched = await _with_matches(session, command)
    in_lake = await list_names(session, lake_patterns_in(each))

    def read(offer: Offer, warn: Callable[[str], None]) -> list[Sample]:
        return command_samples(matched, each, columns, sweeps, warn, in_lake)

    series = sha256(
        ascii(
            (request.app, os.getcwd(), command.texts, tuple(map(without_maker, each)), sorted(sweeps))
        ).encode()
    ).digest()
    await check_allowed(session, replace(request, params=request.params | {"image": (command.image or "",)}))
    request = await _with_conda(session, request, command)
    return await plan_samples(session, request, lambda offers: series, read, selection)


async def _with_matches(session: Session, command: Command) -> Command:
    """Replace each input that is a pattern on `job:` or `lake:`. A match keeps its path from the first wildcard on."""
    names = await list_names(session, [source for _, source in command.inputs if is_value_pattern(source)])
    found: list[tuple[str | None, str]] = []
    for path, source in command.inputs:
        # A file whose own name has a star is not a pattern.
        if is_value_pattern(source) and source not in names.kinds:
            for name in names.matches(source, None):
                found.append(
                    (posixpath.join(path or "", name.removeprefix(f"{fixed_folder(source)}/")), name)
                )
        else:
            found.append((path, source))
    return dataclasses.replace(command, inputs=found)


async def _with_conda(session: Session, request: Request, command: Command) -> Request:
    if not command.conda:
        return request
    from lidc_agent.client.conda import environments

    name = await environments.reference_to(session, command.conda, command.conda_platform, bool(request.gpu))
    request = replace(request, params=request.params | {conda.PARAM: (name,)})
    await check_allowed(session, request)
    return request


async def check_allowed(session: Session, request: Request) -> None:
    trial = Request(request.app, request.version, {"arg": ("true",)}, needs=request.features)
    kind = request.app, request.version, *sorted(request.features)
    if session.host.now() < session.allowed_until.get(kind, 0):
        return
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
    session.allowed_until[kind] = session.host.now() + _ALLOWED_FOR_S
