"""What `--each` names: the rows of a sheet, or the matches of file patterns."""

import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from lidc_agent.apps.params import find_param
from lidc_agent.apps.values import quote
from lidc_agent.client.patterns import read_patterns
from lidc_agent.client.sample import Sample
from lidc_agent.client.sheets import read_sheet
from lidc_agent.errors import UsageError
from lidc_agent.protocol.offer import Offer


def read_samples(
    each: Sequence[str],
    offer: Offer,
    given: Collection[str],
    warn: Callable[[str], None],
    columns: Sequence[str] = (),
) -> list[Sample]:
    """Leaves it to the caller to check the values against the app, and that the files exist. Blocks."""
    sheets = [value for value in each if _is_sheet(value, offer)]
    if not sheets:
        if columns:
            raise UsageError("--column names a column of a sheet, and --each gives no sheet; leave it out")
        return read_patterns(each, offer, given, warn)
    if len(each) > 1:
        raise UsageError(
            f"--each {quote(sheets[0])} is read as a sheet, which goes with no other --each; "
            "give one sheet, or only patterns such as 'KEY=reads/*.fa'"
        )
    return read_sheet(Path(os.path.expanduser(sheets[0])), offer, warn)


def _is_sheet(value: str, offer: Offer) -> bool:
    key, equals, _ = value.partition("=")
    return not (equals and find_param(offer, key)) and os.path.isfile(os.path.expanduser(value))
