"""Finds what a pattern on `job:` or `lake:` matches. A batch's samples are known before their jobs have run."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from glob import escape, has_magic
from pathlib import PurePosixPath
from unicodedata import normalize

from msgspec.structs import replace

from lidc_agent.apps.references import output_of
from lidc_agent.apps.values import quote
from lidc_agent.client import datasets
from lidc_agent.client.jobs import queries
from lidc_agent.client.samples.globs import MAGIC, alternatives, natural
from lidc_agent.client.session import Session
from lidc_agent.errors import LidcError, Unreachable, UsageError
from lidc_agent.host.tasks import for_each
from lidc_agent.protocol import jobs
from lidc_agent.protocol.data import DataName, Listing
from lidc_agent.protocol.jobs import Status
from lidc_agent.protocol.offer import FILE_TYPES
from lidc_agent.protocol.request import Request

AT_ONCE = 8
# After `job:BATCH/*/`, this stands for the name of the sample that the star has matched.
SAMPLE = "{sample}"


def is_pattern(text: str) -> bool:
    return text.startswith(("job:", "lake:")) and bool(MAGIC.search(text))


@dataclass
class LakeNames:
    """The names that some patterns can match, as users write them."""

    # Whether each is a folder. That is not known of an output that has yet to be made.
    kinds: dict[str, bool | None] = field(default_factory=dict)
    batches: set[str] = field(default_factory=set)

    def find(self, pattern: str, folders: bool | None) -> set[str]:
        """With None, both files and folders match."""
        pattern = pattern.rstrip("/")
        found = {pattern} if pattern in self.kinds else set()
        for one in () if found else alternatives(pattern):
            found.update(name for name in self.kinds if _matches(name, self._for_sample(one, name)))
        return {name for name in found if folders is None or self.kinds[name] in (folders, None)}

    def matches(self, pattern: str, folders: bool | None) -> list[str]:
        if not (found := self.find(pattern, folders)):
            raise UsageError(
                f"no {'folder' if folders else 'file'} matches {quote(pattern)}; "
                + (
                    "a pattern finds what is inside one dataset, or among those that `lidc data ls` lists"
                    if pattern.startswith("lake:")
                    else "`lidc status ID` lists a job's outputs, and a batch's are job:BATCH/SAMPLE/FILE"
                )
            )
        return sorted(found, key=natural)

    def sample_of(self, name: str) -> str:
        """Empty unless it is the output of a batch."""
        maker, _, inner = name.partition("/")
        return inner.partition("/")[0] if maker in self.batches else ""

    def add(self, root: str, listing: Listing) -> None:
        self.kinds[root] = listing.folder
        for entry in listing.entries if listing.folder else ():
            self.add_path(root, entry.path, False)
        for folder in listing.empty_folders:
            self.add_path(root, folder, True)

    def add_path(self, root: str, path: str, is_folder: bool) -> None:
        self.kinds[f"{root}/{path}"] = is_folder
        self.kinds.update((f"{root}/{above}", True) for above in PurePosixPath(path).parents[:-1])

    def _for_sample(self, pattern: str, name: str) -> str:
        return pattern.replace(SAMPLE, escape(self.sample_of(name))) if SAMPLE in pattern else pattern


async def list_names(session: Session, patterns: Iterable[str]) -> LakeNames:
    names = LakeNames()
    by_maker: dict[str, list[str]] = {}
    roots: dict[str, None] = {}
    for pattern in (one for typed in patterns for one in alternatives(typed.rstrip("/"))):
        if output := output_of(pattern):
            by_maker.setdefault(output[0], []).append(output[1])
        else:
            roots[fixed_folder(pattern)] = None
    for maker, inner in by_maker.items():
        await _add_outputs(session, names, maker, inner)
    for root in roots:
        await _add_datasets(session, names, root)
    return names


def fixed_folder(pattern: str) -> str:
    """The deepest folder that holds every match."""
    return MAGIC.split(pattern)[0].rpartition("/")[0]


async def with_matches(session: Session, request: Request) -> Request:
    """Replace each pattern among the values of a file parameter by its matches."""
    if not any(map(is_value_pattern, (value for values in request.params.values() for value in values))):
        return request
    offers = (await session.call_shared(jobs.OFFERS, jobs.AppQuery(request.app, request.version))).offers
    types = {
        name.lower(): param.type
        for offer in reversed(offers)
        for name, param in offer.params.items()
        if param.type in FILE_TYPES and not offer.runs_commands
    }
    files = {key: values for key, values in request.params.items() if key.lower() in types}
    names = await list_names(session, filter(is_value_pattern, (v for each in files.values() for v in each)))

    def matched(key: str, value: str) -> list[str]:
        if not is_value_pattern(value):
            return [value]
        kind = types[key.lower()]
        found = names.matches(value, None if kind == "paths" else kind == "dir")
        if len(found) > 1 and kind in ("file", "dir"):
            raise UsageError(
                f"{quote(value)} has {len(found):,} matches, and {key!r} takes one; "
                f"for a job for each, write --each {quote(f'{key}={value}')}"
            )
        return found

    params = {key: tuple(one for v in values for one in matched(key, v)) for key, values in files.items()}
    return replace(request, params=request.params | params)


def without_maker(text: str) -> str:
    """What identifies a command's series. A step on a mended batch then reuses its jobs for the unchanged samples."""
    return re.sub(r"\bjob:[^/]+/", "job:/", text) if "*" in text else text


def is_value_pattern(text: str) -> bool:
    """Outside `--each` it takes a star, since a plain name may well have brackets."""
    return "*" in text and is_pattern(text)


async def _add_outputs(session: Session, names: LakeNames, maker: str, patterns: Sequence[str]) -> None:
    root, found = f"job:{maker}", await queries.status(session, await queries.resolve(session, maker))
    if not found.samples:
        await _add_result(session, names, root, found, f"job {maker}", "write the file's name")
        return
    names.batches.add(root)
    entries = (await queries.batch(session, found.id))[1]
    unlisted: dict[str, Status | None] = {}
    for pattern, entry in ((pattern, entry) for pattern in patterns for entry in entries):
        first, _, inner = pattern.partition("/")
        if first == "**" or first == entry.sample or _part_matches(entry.sample, first):
            if first == "**" or has_magic(inner):
                unlisted[entry.sample] = entry.job
            else:
                name = f"{root}/{entry.sample}/{inner.replace(SAMPLE, entry.sample)}".rstrip("/")
                names.kinds.setdefault(name, None if inner else True)

    async def add_sample(sample: str) -> None:
        advice = f"write the file's name, with {SAMPLE} where it has the sample's"
        await _add_result(session, names, f"{root}/{sample}", unlisted[sample], f"sample {sample}", advice)

    await for_each(unlisted, add_sample, AT_ONCE)


async def _add_result(
    session: Session, names: LakeNames, root: str, job: Status | None, what: str, advice: str
) -> None:
    """Leaving out a job that has no results would make a merge of the rest look complete."""
    if not (job and job.state == "Completed"):
        state = job.state if job else "not submitted"
        raise LidcError(f"{what} is {state}, so no pattern can match the names of its outputs; {advice}")
    if job.result:
        holder = await session.holder(job.id)
        names.add(root, await datasets.listing_of(session, DataName.parse(job.result), holder))


async def _add_datasets(session: Session, names: LakeNames, root: str) -> None:
    """The folder is either in one dataset, or the common start of several datasets' names."""
    org, _, path = root.removeprefix("lake:").partition("/")
    if not org:
        raise UsageError("a pattern cannot stand for an org; write lake:ORG/PATTERN")
    if path:
        try:
            listing = await session.retrying(partial(datasets.listing_of, session, DataName(org, path)))
        except Unreachable:
            raise
        except LidcError:
            pass
        else:
            names.add(root, listing)
            return
    for described in await datasets.listed(session, f"{path}/" if path else ""):
        if (manifest := described.manifest).name.org == org:
            names.add_path(f"lake:{org}", manifest.path, manifest.folder)


def _matches(name: str, pattern: str) -> bool:
    return _parts_match(name.split("/"), pattern.split("/"))


def _parts_match(parts: list[str], wanted: list[str]) -> bool:
    if "**" not in wanted:
        return len(parts) == len(wanted) and all(map(_part_matches, parts, wanted))
    at = wanted.index("**")
    rest = wanted[at + 1 :] or ["*"]
    return _parts_match(parts[:at], wanted[:at]) and any(
        _parts_match(parts[start:], rest) for start in _depths(parts, at)
    )


def _depths(parts: list[str], start: int) -> Iterator[int]:
    """Where a `**` may end. As in a shell, it enters no hidden folder."""
    for depth in range(start, len(parts)):
        yield depth
        if parts[depth].startswith("."):
            return


def _part_matches(part: str, pattern: str) -> bool:
    is_hidden = part.startswith(".") and not pattern.startswith(".")
    return not is_hidden and fnmatchcase(normalize("NFC", part), normalize("NFC", pattern))
