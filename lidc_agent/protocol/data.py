"""Datasets: their names, listings and manifests."""

import re
from bisect import bisect_left
from dataclasses import dataclass
from hashlib import sha256
from itertools import pairwise
from operator import attrgetter
from typing import Annotated
from urllib.parse import quote

from msgspec import Meta, structs

from lidc_agent.errors import LidcError, UsageError
from lidc_agent.net import name as names
from lidc_agent.protocol.codec import Count, Digest, Malformed, Model, Text
from lidc_agent.protocol.identity import LABEL, Principal

DATA = names.generic("ndn", "k8s", "data")
DATA_URI = "/ndn/k8s/data/"
CHUNK_BYTES = 2**20
MAX_FILES = 200_000
MAX_DEPTH = 48
# The results and uploads of jobs are stored under these paths. Only they expire.
JOBS, UPLOADS = "jobs", "uploads"
# The last part of the name of a job's results, and so of their folder when another job takes them whole.
RESULTS = "out"
# How the name ends of what a failed or cancelled job left: jobs/ID/ATTEMPT.partial.
PARTIAL = ".partial"
# Files and folders whose names begin so are lidc's own on a user's disk. They are neither sent nor fetched.
OWN_PREFIX = ".lidc-"
_VERSION = "[0-9]{1,15}"
_UNPRINTABLE = re.compile("[\0-\x1f\x7f\ud800-\udfff]")


def path_problem(path: str) -> str | None:
    """Why a relative path could not safely name a file under a folder."""
    parts = path.split("/")
    if "" in parts or "." in parts or ".." in parts:
        return "it has an empty part, '.' or '..'"
    if _UNPRINTABLE.search(path):
        return "it has a control character, or is not UTF-8"
    size = len(path.encode())
    if len(parts) > MAX_DEPTH or size > 1024 or (size > 255 and any(len(p.encode()) > 255 for p in parts)):
        return "it is too long"
    return None


@dataclass(frozen=True)
class DataName:
    org: str
    path: str
    version: int | None = None

    @staticmethod
    def is_reference(text: str) -> bool:
        return text.startswith(("lake:", DATA_URI))

    @staticmethod
    def parse(text: str) -> "DataName":
        """Read `ORG/PATH[@VERSION]`, with or without `lake:`, or a full NDN name."""
        full = text.startswith(DATA_URI)
        rest = text.removeprefix(DATA_URI if full else "lake:").rstrip("/")
        versioned = re.fullmatch(rf"(.*){'/v=' if full else '@'}({_VERSION})", rest)
        rest = versioned[1] if versioned else rest
        org, _, path = (names.unescaped(rest) if full else rest).partition("/")
        problem = path_problem(path) if re.fullmatch(LABEL, org) and path else "write ORG/PATH"
        if problem:
            raise UsageError(f"{text[:200]!r} is not the name of a dataset: {problem}")
        return DataName(org, path, int(versioned[2]) if versioned else None)

    @property
    def base(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def short(self) -> str:
        """As people type it. A path that ends like a version can be written only in full."""
        if self.version is None and re.search(rf"@{_VERSION}\Z", self.path):
            return str(self)
        return f"{self.org}/{self.path}" + ("" if self.version is None else f"@{self.version}")

    def check_fit_for(self, user: Principal) -> None:
        """Raises unless the user may put a dataset under this name."""
        top = self.path.split("/")[:2]
        if self.org != user.org.name:
            raise LidcError(f"{user} can put data only under {user.org.name}/")
        if self.version is not None:
            raise LidcError("the lake numbers the versions; leave the version out of the name")
        if top[0] == JOBS or (top[0] == UPLOADS and top[1:] != [user.name]):
            raise LidcError(f"{self.org}/{top[0]}/ is kept for the files of jobs; choose another name")

    def covers(self, found: "DataName") -> bool:
        """Whether that is this dataset or, if this has no version, any version of it."""
        return (self.org, self.path) == (found.org, found.path) and self.version in (None, found.version)

    @property
    def name(self) -> names.Name:
        version = () if self.version is None else names.numbered(names.VERSION, self.version)
        return DATA + names.generic(self.org, *self.path.split("/")) + version

    def __str__(self) -> str:
        version = "" if self.version is None else f"/v={self.version}"
        return f"{DATA_URI}{self.org}/{quote(self.path)}{version}"


class Entry(Model, frozen=True, array_like=True, gc=False):
    """One file of a listing. It is encoded as an array, since a listing may have very many."""

    path: str
    size_bytes: Count
    # The SHA-256 of each MiB of plaintext, end to end.
    chunks: bytes
    executable: bool = False
    # In nanoseconds since 1970. It is no part of the listing's digest: a file that was only touched is the same file.
    modified_ns: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None

    @property
    def checksum(self) -> str:
        """Up to 1 MiB, the file's SHA-256. Above that, the SHA-256 of its chunks' hashes."""
        if self.size_bytes > CHUNK_BYTES:
            return f"sha256-chunks:{sha256(self.chunks).hexdigest()}"
        return f"sha256:{(self.chunks or sha256().digest()).hex()}"

    def digest_at(self, offset: int) -> bytes:
        """The SHA-256 of the chunk that holds this byte."""
        start = offset // CHUNK_BYTES * 32
        return self.chunks[start : start + 32]


class Listing(Model, frozen=True):
    """What a dataset holds, in order of path. A single file is one entry with an empty path."""

    folder: bool
    entries: Annotated[tuple[Entry, ...], Meta(max_length=MAX_FILES)] = ()
    empty_folders: Annotated[tuple[Text, ...], Meta(max_length=MAX_FILES)] = ()

    def __post_init__(self) -> None:
        if not self.folder and ([entry.path for entry in self.entries] != [""] or self.empty_folders):
            raise ValueError("a file must be listed as one entry with no path")
        if any(one.path >= after.path for one, after in pairwise(self.entries)):
            raise ValueError("a path is listed twice, or out of order")
        folders = {entry.path.rpartition("/")[0] for entry in self.entries} - {""}
        for folder in self.empty_folders:
            if problem := path_problem(folder):
                raise ValueError(f"cannot use the path {folder[:100]!r}: {problem}")
            folders.add(folder)
        for inner in (f"{folder}/" for folder in folders if not path_problem(folder)):
            if any(self._index(inner[:at]) is not None for at, letter in enumerate(inner) if letter == "/"):
                raise ValueError("a path is listed as both a file and a folder")
        for entry in self.entries:
            if self.folder and (problem := path_problem(entry.path)):
                raise ValueError(f"cannot use the path {entry.path[:100]!r}: {problem}")
            if len(entry.chunks) != 32 * -(-entry.size_bytes // CHUNK_BYTES):
                raise ValueError("a file's hashes do not cover its size")

    def part(self, inner: str) -> "Listing | None":
        """The file or folder at this path inside it; with "", itself."""
        if not inner:
            return self
        if (at := self._index(inner)) is not None:
            return Listing(False, (structs.replace(self.entries[at], path=""),))
        # '0' is the character after '/'.
        first, end = (bisect_left(self.entries, inner + after, key=attrgetter("path")) for after in "/0")
        entries = tuple(structs.replace(e, path=e.path[len(inner) + 1 :]) for e in self.entries[first:end])
        empty = tuple(path[len(inner) + 1 :] for path in self.empty_folders if path.startswith(f"{inner}/"))
        return Listing(True, entries, empty) if entries or empty or inner in self.empty_folders else None

    def _index(self, path: str) -> int | None:
        at = bisect_left(self.entries, path, key=attrgetter("path"))
        return at if at < len(self.entries) and self.entries[at].path == path else None

    @property
    def size_bytes(self) -> int:
        return sum(entry.size_bytes for entry in self.entries)

    @property
    def digest(self) -> bytes:
        digest = sha256(bytes((self.folder,)))
        for entry in self.entries:
            digest.update(entry.path.encode() + bytes((0, entry.executable)) + entry.size_bytes.to_bytes(8))
            digest.update(entry.chunks)
        for path in self.empty_folders:
            digest.update(path.encode() + b"/\0")
        return digest.digest()

    @property
    def times_digest(self) -> bytes:
        """Tells apart two listings that differ only in their modification times. Empty if it has none."""
        times = [entry.modified_ns for entry in self.entries if entry.modified_ns is not None]
        return sha256(b"".join(ns.to_bytes(8, signed=True) for ns in times)).digest()[:8] if times else b""


class Manifest(Model, frozen=True):
    """Signed by the dataset's origin, the agent where it was put, under the dataset's versioned name."""

    path: Text
    version: Count
    owner: Principal
    folder: bool
    size_bytes: Count
    digest: Digest
    times_digest: Annotated[bytes, Meta(max_length=8)] = b""

    @staticmethod
    def of(listing: Listing, path: str, version: int, owner: Principal) -> "Manifest":
        return Manifest(
            path, version, owner, listing.folder, listing.size_bytes, listing.digest, listing.times_digest
        )

    def __post_init__(self) -> None:
        # The origin may be another org's agent, and a runner stages the dataset under the path's last part.
        if problem := path_problem(self.path):
            raise Malformed(f"a dataset cannot have the path {self.path[:100]!r}: {problem}")
        if not re.fullmatch(_VERSION, str(self.version)):
            raise Malformed(f"a dataset cannot have the version {self.version}: it is too large")

    @property
    def name(self) -> DataName:
        return DataName(self.owner.org.name, self.path, self.version)
