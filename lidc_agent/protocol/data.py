"""Datasets: their names, their manifests, and the calls that move them."""

import re
from dataclasses import dataclass
from hashlib import sha256
from typing import Annotated
from urllib.parse import quote, unquote

from msgspec import Meta

from lidc_agent.errors import UsageError
from lidc_agent.net import name as names
from lidc_agent.protocol.calls import LARGE_BYTES, Call, Nonce, Nothing, Ticket
from lidc_agent.protocol.codec import Count, Digest, Model, Text
from lidc_agent.protocol.identity import LABEL, Principal

DATA = names.generic("ndn", "k8s", "data")
DATA_URI = "/ndn/k8s/data/"
CHUNK_BYTES = 2**20
MAX_FILES = 200_000
MAX_DEPTH = 48


def path_problem(path: str) -> str | None:
    """Why a relative path could not safely name a file under a folder."""
    parts = path.split("/")
    if any(part in ("", ".", "..") for part in parts):
        return "it has an empty part, '.' or '..'"
    if re.search("[\0-\x1f\x7f\ud800-\udfff]", path):
        return "it has a control character, or is not UTF-8"
    if len(parts) > MAX_DEPTH or len(path.encode()) > 1024 or any(len(p.encode()) > 255 for p in parts):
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
        versioned = re.fullmatch(rf"(.*){'/v=' if full else '@'}([0-9]{{1,15}})", rest)
        rest = versioned[1] if versioned else rest
        org, _, path = (unquote(rest) if full else rest).partition("/")
        problem = path_problem(path) if re.fullmatch(LABEL, org) and path else "write ORG/PATH"
        if problem:
            raise UsageError(f"{text[:200]!r} is not the name of a dataset: {problem}")
        return DataName(org, path, int(versioned[2]) if versioned else None)

    @property
    def base(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def name(self) -> names.Name:
        version = () if self.version is None else names.numbered(names.VERSION, self.version)
        return DATA + names.generic(self.org, *self.path.split("/")) + version

    def __str__(self) -> str:
        version = "" if self.version is None else f"/v={self.version}"
        return f"{DATA_URI}{self.org}/{quote(self.path)}{version}"


class Entry(Model, frozen=True):
    path: str
    size_bytes: Count
    # The SHA-256 of each MiB of plaintext, end to end.
    chunks: bytes
    executable: bool = False


class Listing(Model, frozen=True):
    """What a dataset holds. A single file is one entry with an empty path."""

    folder: bool
    entries: Annotated[tuple[Entry, ...], Meta(max_length=MAX_FILES)] = ()

    def __post_init__(self) -> None:
        paths = [entry.path for entry in self.entries]
        if not self.folder and paths != [""]:
            raise ValueError("a file must be listed as one entry with no path")
        if len(set(paths)) != len(paths):
            raise ValueError("a path is listed twice")
        for entry in self.entries:
            if self.folder and (problem := path_problem(entry.path)):
                raise ValueError(f"cannot use the path {entry.path[:100]!r}: {problem}")
            if len(entry.chunks) != 32 * -(-entry.size_bytes // CHUNK_BYTES):
                raise ValueError("a file's hashes do not cover its size")

    @property
    def size_bytes(self) -> int:
        return sum(entry.size_bytes for entry in self.entries)

    @property
    def digest(self) -> bytes:
        digest = sha256(bytes((self.folder,)))
        for entry in self.entries:
            digest.update(entry.path.encode() + bytes((0, entry.executable)) + entry.size_bytes.to_bytes(8))
            digest.update(entry.chunks)
        return digest.digest()


class Manifest(Model, frozen=True):
    """Signed by the agent that holds the dataset, under the dataset's versioned name."""

    path: Text
    version: Count
    owner: Principal
    folder: bool
    size_bytes: Count
    digest: Digest

    @property
    def name(self) -> DataName:
        return DataName(self.owner.org.name, self.path, self.version)


class Named(Model, frozen=True):
    name: Text


class Opened(Model, frozen=True):
    manifest: bytes
    listing: Listing
    # For the listed files, end to end.
    ticket: Ticket


class Put(Model, frozen=True):
    name: Text
    listing: Listing
    ticket: Ticket


class Upload(Model, frozen=True):
    ticket: Nonce


class Stored(Model, frozen=True):
    # None while the agent is still fetching the bytes.
    manifest: Manifest | None = None


class Manifests(Model, frozen=True):
    manifests: tuple[Manifest, ...]
    more: bool = False


class After(Model, frozen=True):
    path: Text = ""


PUT = Call("put", "own user", Put, Stored, LARGE_BYTES)
AWAIT_PUT = Call("await-put", "own user", Upload, Stored)
OPEN = Call("open", "own user", Named, Opened, reply_bytes=LARGE_BYTES)
LIST = Call("list", "own user", After, Manifests, reply_bytes=LARGE_BYTES)
REMOVE = Call("remove", "own user", Named, Nothing)
