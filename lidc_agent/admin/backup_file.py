"""The backup's format: a tar file with the keys, settings, database and kept files of one agent.

A file of the lake is named by its hashes. Every other member has its SHA-256 in its header, as a comment.
"""

import hashlib
import io
import os
import re
import shutil
import tarfile
from pathlib import Path
from typing import IO

from lidc_agent.host.storage import Storage

FORMAT = 1
MARK, DATABASE, LAKE_FORMAT, SHIPPED = "lidc-backup", "state/agent.db", "lake/format", "state/shipped"
SET_UP = ("keys", "apps", "policies")


def add_mark(tar: tarfile.TarFile) -> None:
    mark = tarfile.TarInfo(MARK)
    text = b"%d\n" % FORMAT
    mark.size = len(text)
    tar.addfile(mark, io.BytesIO(text))


def add_with_checksum(tar: tarfile.TarFile, path: Path, name: str) -> None:
    with open(path, "rb") as file:
        member = tar.gettarinfo(arcname=name, fileobj=file)
        member.pax_headers = {"comment": _checksum(file)}
        file.seek(0)
        tar.addfile(member, file)


def blob_name(blob: bytes) -> str:
    return f"lake/blobs/{blob.hex()}"


def blob_named(name: str) -> bytes | None:
    found = re.fullmatch("lake/blobs/([0-9a-f]{64})", name)
    return bytes.fromhex(found[1]) if found else None


def read_start(tar: tarfile.TarFile, member: tarfile.TarInfo, size_bytes: int = 100) -> bytes:
    return content.read(size_bytes) if (content := tar.extractfile(member)) else b""


def unpack(tar: tarfile.TarFile, member: tarfile.TarInfo, path: Path, storage: Storage) -> None:
    """Raises tarfile.ReadError if it fails its checksum. The first release wrote none."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if (content := tar.extractfile(member)) is None:
        raise tarfile.ReadError(f"its {member.name[:100]!r} is not a file")
    with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, member.mode & 0o755), "w+b") as file:
        shutil.copyfileobj(content, file, 2**20)
        file.seek(0)
        if (expected := member.pax_headers.get("comment")) and _checksum(file) != expected:
            what = "database" if member.name == DATABASE else repr(member.name[:100])
            raise tarfile.ReadError(f"its {what} is damaged")
    storage.sync(path)


def _checksum(file: IO[bytes]) -> str:
    digest = hashlib.sha256()
    while piece := file.read(2**20):
        digest.update(piece)
    return f"sha256:{digest.hexdigest()}"
