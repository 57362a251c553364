"""Copies a pod's log into its workspace as it comes, so that the log outlasts the pod.

Each line comes with a time stamp. The last stamp copied, with the log's size then, is kept beside the log,
so that a broken connection or a restart neither repeats nor drops a line.
"""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime

from lidc_agent.backends.interface import Workspace
from lidc_agent.backends.kubernetes.api import Api
from lidc_agent.backends.kubernetes.manifest import CONTAINER
from lidc_agent.host.tasks import finished

# A program may be quiet for days, so silence only means connecting again.
SILENCE_S = 300.0
# Such as 2030-01-01T12:00:00.000000000+09:00 and a space.
_LONGEST_STAMP = 40


async def copy(api: Api, pod: str, workspace: Workspace, follow: bool) -> None:
    writer = await asyncio.to_thread(LogWriter, workspace)
    query = {"container": CONTAINER, "timestamps": "true", "follow": str(follow).lower()}
    if writer.since:
        query["sinceTime"] = writer.since[:19].decode() + "Z"
    async with api.stream(
        "GET", api.path("pods", f"{pod}/log"), query, SILENCE_S if follow else 30
    ) as response:
        async for chunk in response.content.iter_any():
            # Wait even if we are cancelled, or the thread could write after the next writer has begun.
            await finished(asyncio.get_running_loop().run_in_executor(None, writer.write, chunk))


class LogWriter:
    def __init__(self, workspace: Workspace) -> None:
        self._log, self._mark = workspace.log, workspace.root / "log.mark"
        self.since, self._size = b"", 0
        with suppress(OSError, ValueError):
            stamp, size = self._mark.read_bytes().split()
            self.since, self._size = _in_utc(stamp), int(size)
        self._log.touch()
        # The current line's time stamp. None until all of it has arrived.
        self._stamp: bytes | None = None
        self._head = b""
        self._caught_up = not self.since

    def write(self, chunk: bytes) -> None:
        """What follows the mark is written over with the same bytes, so a reader never sees the log shrink."""
        kept, mark = bytearray(), b""
        *ended, rest = (self._head + chunk).split(b"\n")
        self._head = b""
        for piece in [*(line + b"\n" for line in ended), rest]:
            if self._stamp is None:
                stamp, space, text = piece.partition(b" ")
                if not space and len(piece) < _LONGEST_STAMP and not piece.endswith(b"\n"):
                    self._head = piece
                    break
                self._stamp, piece = (_in_utc(stamp), text) if space and stamp[:1].isdigit() else (b"", piece)
                self._caught_up = self._caught_up or self._stamp > self.since
            if self._caught_up:
                kept += piece
            if piece.endswith(b"\n"):
                if self._caught_up and self._stamp > self.since:
                    self.since = self._stamp
                if self._caught_up:
                    mark = b"%s %d" % (self.since, self._size + len(kept))
                self._stamp = None
        with self._log.open("r+b") as file:
            file.seek(self._size)
            self._size += file.write(kept)
        if mark:
            temporary = self._mark.with_suffix(".new")
            temporary.write_bytes(mark)
            temporary.replace(self._mark)


def _in_utc(stamp: bytes) -> bytes:
    """A node stamps lines in its own time zone. In UTC, stamps sort as bytes, also when its clocks are put back."""
    if stamp.endswith(b"Z"):
        return stamp
    try:
        moment = datetime.fromisoformat(stamp.decode()).astimezone(UTC)
    except (ValueError, OverflowError):
        return stamp
    return f"{moment:%Y-%m-%dT%H:%M:%S}".encode() + stamp[19:-6] + b"Z"
