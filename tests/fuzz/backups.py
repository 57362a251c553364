"""The reader, check and seeds for backups. An input says how to damage a recorded backup."""

import io
import tarfile
import tempfile
from functools import cache
from pathlib import Path

from lidc_agent.admin.restore import stage_restore
from lidc_agent.folder.layout import Folder

RECORDING = Path(__file__).parents[1] / "formats/v3.tar.xz"
# Less than a block of a tar file, so that it cannot take a member's checksum away and change the member too.
MOST_DAMAGE_BYTES = 400
# A member's headers and the start of its content.
REACH_BYTES = 4 * tarfile.BLOCKSIZE


@cache
def _backup():
    """Its bytes, and where each member starts."""
    with tarfile.open(RECORDING) as recording:
        content = recording.extractfile("backup.tar").read()
    with tarfile.open(fileobj=io.BytesIO(content)) as tar:
        return content, [member.offset for member in tar]


def undamaged():
    return [bytes((member, 2, 0)) for member in range(len(_backup()[1]))]


def read_backup(data):
    """The first byte chooses a member, and the next two a place in it. The rest is written there.

    If the first byte is over 127, the backup also ends there. Returns what `restore` found, and the files.
    """
    content, starts = _backup()
    first, damage = int.from_bytes(data[:1]), data[3 : 3 + MOST_DAMAGE_BYTES]
    at = starts[first % len(starts)] + int.from_bytes(data[1:3]) % REACH_BYTES
    with tempfile.TemporaryDirectory() as scratch:
        source, root = Path(scratch, "backup.tar"), Path(scratch, "agent")
        source.write_bytes(content[:at] + damage + (b"" if first > 127 else content[at + len(damage) :]))
        staged = stage_restore(Folder(root), source)
        return staged, {str(p.relative_to(root)): p.read_bytes() for p in root.rglob("*") if p.is_file()}


@cache
def _restored_whole():
    return read_backup(b"")[1]


def check_restored(restored, data):
    """No file comes back changed. Only the lake's may be missing, and then the admin is told."""
    staged, files = restored
    assert "keys/agent.key" in files and files.items() <= _restored_whole().items()
    missing = _restored_whole().keys() - files.keys()
    assert all("/blobs/" in name for name in missing)
    assert bool(missing) == bool(staged.damaged_datasets)
