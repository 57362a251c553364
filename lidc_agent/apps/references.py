"""Resolves a request's file parameters to datasets: by name, by accession, or by the app's default."""

import re
from collections.abc import Mapping

from lidc_agent.errors import UsageError
from lidc_agent.protocol import conda
from lidc_agent.protocol.data import JOBS, RESULTS, DataName, Manifest, path_problem
from lidc_agent.protocol.lake import Reference
from lidc_agent.protocol.offer import ACCESSION, FILE_TYPES, Offer, Param
from lidc_agent.protocol.request import MAX_INPUT_FILES, check_id_prefix

_ACCESSION = re.compile(r"[A-Za-z]{1,6}_?[0-9]{3,12}(\.[0-9]{1,3})?")


def is_accession(param: Param, text: str) -> bool:
    return bool(param.accession and _ACCESSION.fullmatch(text))


def output_of(text: str) -> tuple[str, str] | None:
    """Read `job:ID/FILE` or `job:ID`. The id may be a prefix, which the client completes before it submits."""
    if not text.startswith("job:"):
        return None
    job, _, inner = text.removeprefix("job:").rstrip("/").partition("/")
    if inner and (problem := path_problem(inner)):
        raise UsageError(f"{text[:200]!r} is not the name of an output: {problem}")
    return check_id_prefix(job), inner


def expand(param: Param, text: str) -> list[Reference]:
    """Empty for a text that names nothing in the lake."""
    if DataName.is_reference(text) or output_of(text):
        return [Reference(text)]
    templates = param.accession if is_accession(param, text) else ()
    return [Reference(template.replace(ACCESSION, text.upper()), by_app=True) for template in templates]


def references(offer: Offer, params: Mapping[str, tuple[str, ...]]) -> dict[str, tuple[Reference, ...]]:
    """By the request's spelling of each parameter."""
    declared = {name.lower(): param for name, param in offer.params.items() if param.type in FILE_TYPES}
    found: dict[str, tuple[Reference, ...]] = {}
    for typed, values in params.items():
        if param := declared.get(typed.lower()):
            expanded = [expand(param, value) for value in values]
            if [] in expanded:
                raise UsageError(
                    f"parameter {typed!r}: {values[expanded.index([])][:200]!r} is not in the lake; "
                    "a request names a file as lake:ORG/PATH or /ndn/k8s/data/ORG/PATH"
                )
            if offer.runs_commands and typed.lower() == conda.PARAM:
                conda.platform_named_by("".join(values))
            found[typed] = tuple(reference for each in expanded for reference in each)
    given = set(map(str.lower, params))
    for name, param in offer.params.items():
        if param.type in FILE_TYPES and param.default is not None and name.lower() not in given:
            found[name] = (Reference(param.default, by_app=True),)
    if sum(map(len, found.values())) > MAX_INPUT_FILES:
        raise UsageError(f"a job may name {MAX_INPUT_FILES:,} files; pass a folder instead")
    return found


def base_name(reference: Reference) -> str:
    if output := output_of(reference.name):
        return output[1].rpartition("/")[2] or RESULTS
    return DataName.parse(reference.name).base


def names(reference: Reference, manifest: Manifest) -> bool:
    if output := output_of(reference.name):
        parts = manifest.path.split("/", 4)  # jobs, the id, the attempt, RESULTS and the file.
        return (parts[:2], parts[3:]) == ([JOBS, output[0]], [RESULTS, *filter(None, output[1:])])
    return DataName.parse(reference.name).covers(manifest.name)
