"""Puts jobs into rows: one job's request and times, and a list of jobs."""

import shlex
from collections.abc import Sequence

from lidc_agent.cli.output import local_time, show_json, show_table
from lidc_agent.client.jobs.job import job_of
from lidc_agent.protocol.data import DataName
from lidc_agent.protocol.jobs import Status
from lidc_agent.protocol.resources import Resources
from lidc_agent.units import MIB, format_duration, format_size

Rows = list[tuple[str, str | None]]
# A parameter may have 2,000 values. `--json` has them all.
MOST_VALUES_SHOWN = 20
COMMAND_CHARS = 60


def name_rows(job: Status) -> Rows:
    rows: Rows = [("name", job.name)] if job.name else []
    return rows + [("label", f"{key}={value}") for key, value in job.labels.items()]


def asked_rows(job: Status) -> Rows:
    rows = _command_rows(job) if job.command is not None else _app_rows(job)
    if job.cpu is not None:
        size = Resources(job.cpu, job.memory_mib or 0, job.disk_mib or 0, job.gpu or 0).on(job.nodes or 1)
        limit = f", for up to {format_duration(job.runtime_s)}" if job.runtime_s else ""
        most = (
            f"; its memory may grow to {format_size(job.max_memory_mib * MIB)}" if job.max_memory_mib else ""
        )
        rows.append(("size", size + limit + most))
    return rows


def time_rows(job: Status) -> Rows:
    moments = {"submitted": job.submitted_at, "started": job.started_at, "ended": job.ended_at}
    texts = {label: local_time(at) for label, at in moments.items() if at}
    if job.started_at and job.ended_at:
        texts["ended"] += f", after {format_duration(job.ended_at - job.started_at)}"
    return list(texts.items())


def show_jobs(found: Sequence[Status], as_json: bool) -> None:
    """A column that would be empty is left out, apart from the first five."""
    if as_json:
        show_json([vars(job_of(job)) for job in found])
        return
    columns: dict[str, Sequence[str | None]] = {
        "ID": [job.id for job in found],
        "APP": [job.app for job in found],
        "STATE": [job.state for job in found],
        "CLUSTER": [job.cluster for job in found],
        "SUBMITTED": [local_time(job.submitted_at) for job in found],
    }
    optional: dict[str, Sequence[str | None]] = {
        "BATCH": [job.batch for job in found],
        "SAMPLE": [job.sample for job in found],
        "RETRIED AS": [job.retried_as for job in found],
        "NAME": [job.name for job in found],
        "LABELS": [",".join(f"{key}={value}" for key, value in job.labels.items()) or None for job in found],
        "COMMAND": [_shortened(job.command) for job in found],
    }
    columns |= {heading: cells for heading, cells in optional.items() if any(cells)}
    if found:
        show_table([tuple(columns), *zip(*columns.values(), strict=True)])


def _app_rows(job: Status) -> Rows:
    rows: Rows = []
    for label, given in (
        ("param", {k: v for k, v in job.params.items() if k not in job.inputs}),
        ("input", job.inputs),
    ):
        for key, values in given.items():
            shown = map(_as_typed, values) if label == "input" else values
            rows += _bounded(label, [f"{key}={value}" for value in shown])
    return rows


def _command_rows(job: Status) -> Rows:
    first, *others = (job.command or "").split("\n")
    rows: Rows = [("command", first), *(("", line) for line in others)]
    sources = zip(job.params.get("at", ()), job.inputs.get("input", ()), strict=False)
    rows += _bounded("input", [f"{path}={_as_typed(source)}" for path, source in sources])
    for key, values in job.params.items():
        if key not in ("arg", "at", "input"):
            rows += _bounded(key, list(map(shlex.quote, values)))
    return rows


def _bounded(label: str, texts: Sequence[str]) -> Rows:
    rows: Rows = [(label, text) for text in texts[:MOST_VALUES_SHOWN]]
    if len(texts) > MOST_VALUES_SHOWN:
        rows.append((label, f"and {len(texts) - MOST_VALUES_SHOWN:,} more"))
    return rows


def _as_typed(name: str) -> str:
    short = DataName.parse(name).short if DataName.is_reference(name) else name
    return short if short == name else f"lake:{short}"


def _shortened(command: str | None) -> str | None:
    line = " ".join((command or "").split())
    return (line if len(line) <= COMMAND_CHARS else f"{line[: COMMAND_CHARS - 3]}...") or None
