"""Finds attributes that nothing declares, or that are compared with a value of another kind."""

import re
from collections.abc import Iterable, Iterator, Mapping

from lidc_agent.classad import parse
from lidc_agent.classad.outline import comparisons
from lidc_agent.errors import suggestion
from lidc_agent.matching.ads import CLUSTER_ATTRIBUTES, JOB_ATTRIBUTES

_KINDS = {bytes: "string", str: "string", bool: "boolean", int: "number", float: "number", tuple: "list"}

_SECONDS, _DATE = r"(\btime\(\)|\bCurrentTime\b(?!\())", r'\babsTime\("[^"]*"\)'
_SECONDS_AGAINST_DATE = re.compile(
    rf"{_SECONDS}\s*[<>]=?\s*{_DATE}(?!\s*-)|{_DATE}\s*[<>]=?\s*{_SECONDS}", re.IGNORECASE
)

# By name, the kinds of value that it has somewhere.
Vocabulary = dict[str, tuple[str, ...]]


def vocabulary(declared: Iterable[Mapping[str, object]]) -> Vocabulary:
    kinds: dict[str, set[str]] = {}
    for attributes in declared:
        for name, value in attributes.items():
            kinds.setdefault(name, set()).add(_KINDS[type(value)])
    return {name: tuple(sorted(found)) for name, found in kinds.items()}


def find_mistakes(
    text: str, job_scope: str, clusters: Vocabulary, attrs: Vocabulary | None, nobody: str
) -> Iterator[str]:
    """`job_scope` is MY or TARGET. `attrs` is None for a policy, which is for jobs with any --attr."""
    its = _with_built_in(clusters, CLUSTER_ATTRIBUTES | {"Arch": "string", "OpSys": "string"})
    jobs = _with_built_in(attrs or {}, JOB_ATTRIBUTES)
    cluster_scope = "TARGET" if job_scope == "MY" else "MY"
    known = {job_scope: jobs, cluster_scope: its, "": its | jobs if job_scope == "MY" else jobs | its}
    for scope, name in parse(text).references:
        if attrs is None and (job_scope, scope) == ("MY", "") and name.lower() in its.keys() - jobs.keys():
            yield f"a user could set {name} with --attr; for the cluster's, write TARGET.{name}"
        if name.lower() in known[scope]:
            continue
        if name.lower() in known[""]:
            whose, meant = ("cluster", cluster_scope) if scope == job_scope else ("job", job_scope)
            yield f"{scope}.{name} is undefined; the {whose} has that attribute, so write {meant}.{name}"
            continue
        hint = suggestion(name, [spelt for spelt, _ in known[scope].values()])
        if scope != job_scope:
            yield f"{nobody} the attribute {name}." + (
                hint or ("" if scope else f' For a job\'s, write {job_scope}.{name}; for text, "{name}".')
            )
        elif attrs is not None:
            yield f"the job has no attribute {name}.{hint or ' Give it with --attr.'}"
        elif name.lower().startswith("request") or (
            hint and abs(len(hint) - len(f" Did you mean {name!r}?")) < 2
        ):
            yield f"no job has the attribute {name}, unless by --attr.{hint}"
    if _SECONDS_AGAINST_DATE.search(text):
        yield "time() is a number, and is compared with a date; write currentTime()"
    for scope, name, literal in comparisons(text):
        _, kinds = known[scope].get(name.lower(), (name, set()))
        if kinds and literal in _KINDS and _KINDS[literal] not in kinds:
            yield f"{name} is a {' or a '.join(sorted(kinds))}, and is compared with a {_KINDS[literal]}"


def _with_built_in(declared: Vocabulary, built_in: Mapping[str, str]) -> dict[str, tuple[str, set[str]]]:
    found: dict[str, tuple[str, set[str]]] = {}
    for name, kinds in declared.items():
        found.setdefault(name.lower(), (name, set()))[1].update(kinds)
    return found | {name.lower(): (name, {kind}) for name, kind in built_in.items()}
