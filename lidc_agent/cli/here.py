"""`lidc jobs --here` and `lidc cancel --here`: what runs on this cluster, for every org."""

import sys
from contextlib import suppress

from msgspec.structs import replace

from lidc_agent.cli.connect import chosen_folder, in_session
from lidc_agent.cli.output import confirm, local_time, show_json, show_table, tell
from lidc_agent.client.session import Session
from lidc_agent.errors import LidcError, UsageError
from lidc_agent.protocol import control
from lidc_agent.protocol.control import MAX_REASON_CHARS, AttemptHere, CancelHere, HereFilter, HerePage
from lidc_agent.protocol.jobs import FINAL, STATES
from lidc_agent.protocol.request import has_prefix
from lidc_agent.units import format_duration


def check_reason(reason: str | None) -> str:
    text = " ".join((reason or "").split())
    if len(text) > MAX_REASON_CHARS:
        raise UsageError(f"a reason may have {MAX_REASON_CHARS} characters")
    return text


def list_here(wanted: HereFilter, limit: int | None, as_json: bool) -> None:
    found = _find(wanted, limit)
    if found or as_json:
        _show(found, as_json)
    else:
        tell(
            "No job has come to this cluster."
            if wanted == HereFilter()
            else "No job here passes that filter."
        )


def cancel_here(wanted: HereFilter, reason: str | None, yes: bool, as_json: bool) -> None:
    order = CancelHere(wanted, check_reason(reason))
    if wanted == HereFilter():
        raise UsageError("name the jobs, or give a filter; `--state Running --state Pending` means all")
    chosen_folder().require_agent()
    if not (wanted.jobs or wanted.backend_id or yes):
        states = tuple(state for state in wanted.states or STATES if state not in FINAL)
        unended = _find(replace(wanted, states=states), None) if states else []
        if unended:
            confirm(f"This cancels {len(unended)} job{'' if len(unended) == 1 else 's'} on this cluster")
    ended = list(in_session(lambda session: session.call(control.CANCEL_HERE, order), "agent").attempts)
    if ended or as_json:
        _show(ended, as_json)
    if ended:
        tell(
            f"Cancelled {len(ended)} here. They may run on another cluster, and do not come back to this one."
        )
    missed = [begun for begun in wanted.jobs if not any(has_prefix(row.id, begun) for row in ended)]
    for begun in missed:
        tell(f"lidc: no job {begun} runs or waits here")
    if missed:
        sys.exit(1)
    if not ended:
        raise LidcError("no job that runs or waits here passes that filter")


def others_jobs(texts: tuple[str, ...]) -> list[str]:
    """The jobs of these ids that run or wait on this cluster, and are not our own. Only the admin can find any."""

    async def own_name(session: Session) -> tuple[str, str]:
        return session.me.principal.name, session.me.principal.org.name

    with suppress(LidcError):
        if chosen_folder().agent_is_running():
            begun = tuple(text.strip().lower() for text in texts)
            rows, me = _find(HereFilter(begun, ("Pending", "Running")), None), in_session(own_name)
            return list(dict.fromkeys(row.id for row in rows if (row.user, row.org) != me))
    return []


def _find(wanted: HereFilter, limit: int | None) -> list[AttemptHere]:
    """The newest `limit`, the newest last."""

    async def read(session: Session) -> list[AttemptHere]:
        found: dict[tuple[str, int], AttemptHere] = {}
        before = None
        while limit is None or len(found) < limit:
            page = await session.call(control.HERE, HerePage(wanted, min(1000, (limit or 1000)), before))
            found |= {(row.id, row.attempt): row for row in page.attempts}
            if (before := page.next) is None:
                break
        return list(found.values())[:limit][::-1]

    chosen_folder().require_agent()
    return in_session(read, "agent")


def _show(rows: list[AttemptHere], as_json: bool) -> None:
    if as_json:
        show_json([row.flat() for row in rows])
        return
    heading = (
        "ID",
        "ORG",
        "USER",
        "APP",
        "STATE",
        "SIZE",
        "LIMIT",
        "ACCEPTED",
        "STARTED",
        "ENDED",
        "BACKEND ID",
    )
    cells = (
        (
            *(row.id, row.org, row.user, row.app, row.state, row.resources.on(row.nodes)),
            row.runtime_s and format_duration(row.runtime_s),
            *(at and local_time(at) for at in (row.accepted_at, row.started_at, row.ended_at)),
            row.backend_id,
        )
        for row in rows
    )
    show_table([heading, *cells])
