"""The reader, check and seeds for backups. An input says where to overwrite a real backup, and with what."""

import io
import tarfile
import tempfile
from functools import cache
from pathlib import Path

from lidc_agent.admin import init
from lidc_agent.admin.backups import back_up
from lidc_agent.admin.restore import stage_restore
from lidc_agent.folder.layout import Folder
from lidc_agent.host.clock import Host

# Less than a block of a tar file, so that it cannot take a member's checksum away and change the member too.
MOST_DAMAGE_BYTES = 400
# A member's headers and the start of its content.
REACH_BYTES = 4 * tarfile.BLOCKSIZE


@cache
def _backup():
    """Its bytes, and where each member starts."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Folder(Path(scratch, "agent"))
        init.create_org(folder, "uni-a", "main", "ada", init.Choices("127.0.0.1:6464"), Host())
        content = back_up(folder, Path(scratch, "backup.tar")).path.read_bytes()
    with tarfile.open(fileobj=io.BytesIO(content)) as tar:
        return content, [member.offset for member in tar]


def undamaged():
    return [bytes((member, place, 0)) for member in range(8) for place in (0, 2, 6)]


def read_backup(data):
    """The first byte chooses a member, and the next two a place in it. Returns the files that were restored."""
    content, starts = _backup()
    at = starts[int.from_bytes(data[:1]) % len(starts)] + int.from_bytes(data[1:3]) % REACH_BYTES
    damage = data[3 : 3 + MOST_DAMAGE_BYTES]
    with tempfile.TemporaryDirectory() as scratch:
        source, root = Path(scratch, "backup.tar"), Path(scratch, "agent")
        source.write_bytes(content[:at] + damage + content[at + len(damage) :])
        stage_restore(Folder(root), source)
        return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


@cache
def _restored_whole():
    return read_backup(b"")


def check_restored(files, data):
    assert "keys/agent.key" in files
    assert files == _restored_whole()
