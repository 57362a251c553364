"""`lidc doctor`."""

import asyncio
import logging
import sys
from dataclasses import asdict

import click

from lidc_agent.backends.interface import Finding
from lidc_agent.cli.connect import chosen_folder
from lidc_agent.cli.output import dir_option, json_option, show, show_json
from lidc_agent.doctor.checkup import findings


@click.command()
@json_option
@dir_option
def doctor(as_json: bool) -> None:
    """Check the settings, keys, storage, backend, clock and reachability, and run a tiny trial job.

    Exits 1 if there is a problem; a warning alone does not count.
    """
    logging.disable(logging.WARNING)  # What the backend would log is among the findings.
    found: list[Finding] = []

    async def check() -> None:
        async for finding in findings(chosen_folder()):
            found.append(finding)
            if not as_json:
                show(f"{finding.level:<8} {finding.subject:<13} {finding.text}")

    asyncio.run(check())
    if as_json:
        show_json([asdict(finding) for finding in found])
    sys.exit(any(finding.level == "problem" for finding in found))
