"""Copies a job's output to our own."""

import codecs
import sys

import click

from lidc_agent.cli.output import plain
from lidc_agent.client.jobs import queries
from lidc_agent.client.session import Session


async def show_streams(session: Session, job_id: str, stdout_to_stderr: bool) -> None:
    """Until the job ends. On a terminal, control codes are shown as text."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    async for page in queries.logs(session, job_id, follow=True):
        if sys.stdout.isatty():
            page = "".join(c if c in "\n\r\t" else plain(c) for c in decoder.decode(page)).encode()
        click.echo(page, nl=False, err=stdout_to_stderr)
