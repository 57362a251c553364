"""Copies a job's stdout and stderr to our own."""

import codecs
import sys
from hashlib import sha256

import click

from lidc_agent.cli.output import plain, tell
from lidc_agent.client.jobs import queries
from lidc_agent.client.session import Session
from lidc_agent.errors import InexactStream


class Replay:
    """Passes on a stream once, though each attempt of a job writes it from its start."""

    def __init__(self) -> None:
        self._passed, self._passed_bytes = sha256(), 0
        self.begin_again()

    def begin_again(self) -> None:
        self._repeated, self._left_to_repeat = sha256(), self._passed_bytes
        self._expected = self._passed.digest()

    @property
    def is_exact(self) -> bool:
        """Whether what has been passed on is what the latest attempt wrote."""
        return self._repeated.digest() == self._expected

    def new_part(self, content: bytes) -> bytes:
        old, new = content[: self._left_to_repeat], content[self._left_to_repeat :]
        self._repeated.update(old)
        self._left_to_repeat -= len(old)
        if not self.is_exact:
            return b""
        self._passed.update(new)
        self._passed_bytes += len(new)
        return new


async def show_streams(session: Session, job_id: str, stdout_to_stderr: bool) -> str | None:
    """Until the job ends. If stdout goes to a file or a pipe, and is not what a local run gives, return why.

    On a terminal, control codes are shown as text.
    """
    is_kept = not (stdout_to_stderr or sys.stdout.isatty())
    decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in ("stdout", "stderr")}
    replay, attempt = Replay(), None
    try:
        async for part in queries.log_parts(session, job_id, follow=True):
            if attempt not in (None, part.attempt):
                tell(f"The job has started again, as attempt {part.attempt}.")
                replay.begin_again()
            attempt, to_stderr = part.attempt, stdout_to_stderr or part.stream == "stderr"
            content = replay.new_part(part.content) if is_kept and not to_stderr else part.content
            if (sys.stderr if to_stderr else sys.stdout).isatty():
                text = decoders[part.stream].decode(content)
                content = "".join(c if c in "\n\r\t" else plain(c) for c in text).encode()
            click.echo(content, nl=False, err=to_stderr)
    except InexactStream as error:
        if is_kept:
            return str(error)
        tell(f"warning: {error}")
    if not replay.is_exact:
        return f"stdout has what an earlier attempt wrote; `lidc logs {job_id} --stdout` gives the last one's"
    return None
