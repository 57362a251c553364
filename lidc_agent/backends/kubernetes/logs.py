"""Copies a pod's log into its workspace as it comes, so that the log outlasts the pod.

Each line comes with a time stamp. The last stamp copied, with the log's size then, is kept beside the log,
so that a broken connection or a restart neither repeats nor drops a line.

A node rotates a large log, and serves only the newest file. So if the last line that we copied does not come again,
lines may have been lost, and we say so in the log. Our script prints a first line, so that there always is such a line.
"""

import asyncio
import sys
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from lidc_agent.backends.interface import Workspace
from lidc_agent.backends.kubernetes.api import Api
from lidc_agent.backends.kubernetes.manifest import CONTAINER, FIRST_LINE
from lidc_agent.backends.kubernetes.objects import Pod
from lidc_agent.backends.kubernetes.pods import has_run, reached, runs_our_script
from lidc_agent.host.tasks import finished

# A program may be quiet for days, so silence only means connecting again.
SILENCE_S = 300.0
# Such as 2030-01-01T12:00:00.000000000+09:00 and a space.
_LONGEST_STAMP = 40
_FIRST_LINE = f"{FIRST_LINE}\n".encode()
# Sorts before every stamp.
_NO_STAMP = b"0"
ROTATED = b"[lidc: lines may be missing here, because the node rotated this log]\n"
CUT_SHORT = b"[lidc: the end of this log may be missing, because its pod could no longer be read]\n"


async def copy(api: Api, pod: Pod, workspace: Workspace, follow: bool) -> bool:
    """The logs of a job's steps come one after the other. Once a step's has begun, those before it are whole.

    Returns False if the node no longer has one of them.
    """
    were_served = True
    containers = reached(pod)
    begun = await asyncio.to_thread(lambda: [_mark_of(workspace, one.name).exists() for one in containers])
    for index, container in enumerate(containers):
        is_current = index == len(containers) - 1
        if not any(begun[index + 1 :]) and (index == 0 or has_run(container.state)):
            were_served &= await _copy_one(
                api, pod, workspace, container.name, index > 0, follow and is_current
            )
    return were_served


def _mark_of(workspace: Workspace, container: str) -> Path:
    return workspace.root / ("log.mark" if container == CONTAINER else f"log-{container}.mark")


async def _copy_one(
    api: Api, pod: Pod, workspace: Workspace, container: str, appends: bool, follow: bool
) -> bool:
    writer = await asyncio.to_thread(LogWriter, workspace, runs_our_script(pod), container, appends)
    query = {"container": container, "timestamps": "true", "follow": str(follow).lower()}
    if writer.since > _NO_STAMP:
        query["sinceTime"] = writer.since[:19].decode() + "Z"
    async with api.stream(
        "GET", api.path("pods", f"{pod.metadata.name}/log"), query, SILENCE_S if follow else 30
    ) as response:
        async for chunk in response.content.iter_any():
            # Wait even if we are cancelled, or the thread could write after the next writer has begun.
            await finished(asyncio.get_running_loop().run_in_executor(None, writer.write, chunk))
    if not follow:
        await asyncio.to_thread(writer.finish)
    return not writer.got_error


def note(workspace: Workspace, line: bytes) -> int:
    """Add a line of our own, unless the log ends with it already. Returns the log's size."""
    with workspace.log.open("a+b") as file:
        file.seek(max(0, file.tell() - len(line)))
        tail = file.read()
        if tail != line:
            file.write(line if tail[-1:] in (b"", b"\n") else b"\n" + line)
        return file.tell()


class LogWriter:
    def __init__(
        self,
        workspace: Workspace,
        has_first_line: bool = False,
        container: str = CONTAINER,
        appends: bool = False,
    ) -> None:
        """`has_first_line` says that the log begins with our script's line, which is left out.

        With `appends`, it goes after what earlier containers have written.
        """
        self._workspace = workspace
        self._log, self._mark = workspace.log, _mark_of(workspace, container)
        self.since, self._size, gap_noted = b"", 0, False
        if appends and self._log.exists():
            self._size = self._log.stat().st_size
        # How many of the lines that we have bear the stamp `since`. CRI-O gives one stamp to all that it reads at once.
        self._alike = 0
        with suppress(OSError, ValueError):
            stamp, size, *more = self._mark.read_bytes().split()
            self.since, self._size, gap_noted = _in_utc(stamp), int(size), b"gap" in more
            self._alike = int(more[0]) if more else sys.maxsize
        self._alike_to_skip = self._alike
        # Whether a line that we know has yet to show that this stream joins up with what we have.
        self._may_have_gap = bool(self.since or has_first_line) and not gap_noted
        # A node that has removed the container still answers 200, with its complaint in place of the stamped lines.
        self.got_error = False
        self._log.touch()
        # The current line's time stamp. None until all of it has arrived.
        self._stamp: bytes | None = None
        self._head = b""
        self._caught_up = not (self.since or has_first_line)

    def write(self, chunk: bytes) -> None:
        """What follows the mark is written over with the same bytes, so a reader never sees the log shrink."""
        kept, mark = bytearray(), b""
        *ended, rest = (self._head + chunk).split(b"\n")
        self._head = b""
        for piece in [*(line + b"\n" for line in ended), rest]:
            if self._stamp is None:
                stamp, space, text = piece.partition(b" ")
                may_be_first = self._may_have_gap and not self.since and _FIRST_LINE.startswith(text)
                if (may_be_first if space else len(piece) < _LONGEST_STAMP) and not piece.endswith(b"\n"):
                    self._head = piece
                    break
                self._stamp, piece = (_in_utc(stamp), text) if space and stamp[:1].isdigit() else (b"", piece)
                self.got_error = self._may_have_gap and not self._stamp
                if self._may_have_gap and self._stamp:
                    self._may_have_gap = False
                    if may_be_first and piece == _FIRST_LINE:
                        self.since, self._alike, self._alike_to_skip = self._stamp, 1, 1
                        mark = b"%s %d 1" % (self.since, self._size)
                    elif self._stamp > self.since:
                        self._note_gap()
                self._caught_up = self._caught_up or self._is_new(self._stamp)
            if self._caught_up:
                kept += piece
            if piece.endswith(b"\n"):
                if self._caught_up and self._stamp > self.since:
                    self.since, self._alike = self._stamp, 0
                if self._caught_up:
                    self._alike += 1 if self._stamp == self.since else 0
                    mark = b"%s %d %d" % (self.since, self._size + len(kept), self._alike)
                self._stamp = None
        with self._log.open("r+b") as file:
            file.seek(self._size)
            self._size += file.write(kept)
        if mark:
            self._save(mark)

    def finish(self) -> None:
        """The pod has ended, and all that its node has of the log has come."""
        if self._may_have_gap and not self.got_error:
            self._note_gap()

    def _is_new(self, stamp: bytes) -> bool:
        if stamp != self.since or not stamp:
            return stamp > self.since
        self._alike_to_skip -= 1
        return self._alike_to_skip < 0

    def _note_gap(self) -> None:
        self._size = note(self._workspace, ROTATED)
        self._save(b"%s %d 0 gap" % (self.since or _NO_STAMP, self._size))

    def _save(self, mark: bytes) -> None:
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
