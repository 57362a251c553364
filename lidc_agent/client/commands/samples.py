"""Makes a command's samples from a sheet, from file patterns and from sweeps. These calls block."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from math import prod

from lidc_agent.apps.values import quote
from lidc_agent.client.batches.each import read_samples
from lidc_agent.client.commands import inputs, placeholders
from lidc_agent.client.commands.command import Command
from lidc_agent.client.lake_patterns import LakeNames
from lidc_agent.client.samples.sample import Sample, name_problem, refuse_by_place
from lidc_agent.client.samplesheets.columns import SAMPLE, SIZES
from lidc_agent.errors import LidcError, Mistakes, UsageError
from lidc_agent.protocol.batches import MAX_SAMPLES
from lidc_agent.protocol.offer import Offer, Param
from lidc_agent.protocol.request import COMMAND_APP
from lidc_agent.protocol.resources import Resources

Sweeps = dict[str, list[str]]


def read_sweeps(words: Sequence[str]) -> Sweeps:
    sweeps: Sweeps = {}
    for word in words:
        key, equals, listed = (part.strip() for part in word.partition("="))
        if not (equals and re.fullmatch(placeholders.NAME, key)):
            raise UsageError(f"--sweep {quote(word)} is not KEY=VALUE,VALUE")
        if key.lower() in sweeps:
            raise UsageError(f"--sweep is given twice for {key}; list its values with commas")
        sweeps[key.lower()] = [value.strip() for value in listed.removesuffix(",").split(",")]
    return sweeps


def command_samples(
    command: Command,
    each: Sequence[str],
    columns: Sequence[str],
    sweeps: Sweeps,
    warn: Callable[[str], None],
    in_lake: LakeNames | None = None,
) -> list[Sample]:
    """Each has the parameters of its job."""
    used = placeholders.names_in(command.texts)
    for key, listed in sweeps.items():
        if key not in used:
            raise UsageError(
                f"every job of the sweep would be the same; write {{{key}}} where the value goes"
            )
        if not all(listed):
            raise UsageError(f"the sweep of {key} has an empty value")
    offer = _as_offer(command, [name for name in used if name not in sweeps], each)
    rows = read_samples(each, offer, (), warn, columns, in_lake) if each else [Sample("", "", {}, {})]
    if len(rows) * prod(map(len, sweeps.values())) > MAX_SAMPLES:
        raise UsageError(f"that is over the limit of {MAX_SAMPLES:,} jobs in a batch")
    given = {key for row in rows for key in (*row.params, *row.columns)}
    for name in (name for name in used if name not in (*given, *sweeps, SAMPLE)):
        warn(f"warning: nothing gives a value to {{{name}}}, so it stands for itself")

    samples: list[Sample] = []
    taken: dict[str, str] = {}
    problems: dict[str, list[str]] = {}
    notes: dict[str, None] = {}
    for row, swept in product(rows, product(*sweeps.values())):
        parts = [f"{key}={value}".replace("/", "_") for key, value in zip(sweeps, swept, strict=True)]
        name = "_".join(filter(None, (row.name, *parts)))
        place = ", ".join(filter(None, (row.place, *parts)))
        values = {SAMPLE: row.name or name} | _values(row, offer) | dict(zip(sweeps, swept, strict=True))
        try:
            if empty := [key for key in used if key in given and key not in values]:
                raise UsageError(f"it has no value for {{{empty[0]}}}")
            if problem := name_problem(name, f"job {len(samples) + 1}", taken):
                raise UsageError(problem)
            params = command.params(values, notes.setdefault)
            samples.append(replace(row, name=name, place=place, params=params, shown=command.shown(values)))
        except LidcError as error:
            for line in error.lines if isinstance(error, Mistakes) else [str(error)]:
                problems.setdefault(line, []).append(place)
    refuse_by_place(problems, len(rows) * prod(map(len, sweeps.values())))
    for note in list(notes)[:10]:
        warn(note)
    return samples


def _as_offer(command: Command, names: Sequence[str], each: Sequence[str]) -> Offer:
    """An app whose parameters are the placeholders, so that a sheet is read as it is for any app."""
    files = {source[1:-1].lower() for _, source in command.inputs}
    files |= {value.partition("=")[0].lower() for value in each if not os.path.isfile(value)}
    params = {
        name: Param("file" if name in files else "string", optional=True)
        for name in names
        if name not in SIZES
    }
    if each and not params:
        raise UsageError("every job would be the same; write {COLUMN} or {sample} where a value goes")
    return Offer(COMMAND_APP, "", b"", params, Resources())


def _values(row: Sample, offer: Offer) -> dict[str, str]:
    """A file in the current folder is named from there."""
    values = dict(row.settings)
    for key, [value] in row.params.items():
        if offer.params[key].type == "file" and not inputs.is_in_lake(value):
            inner = os.path.relpath(value)
            value = (
                value if inner.partition("/")[0] == ".." else f"./{inner}" if inner.startswith("-") else inner
            )
        values[key] = value
    return values
