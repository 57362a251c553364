"""Reads the samples that `--each` names: the rows of a sheet, or the matches of file patterns."""

import os
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from lidc_agent.apps.params import find_param
from lidc_agent.apps.values import quote
from lidc_agent.client.lake_patterns import LakeNames, is_pattern
from lidc_agent.client.samples.crossed_mates import check_crossed_mates
from lidc_agent.client.samples.globs import MAGIC
from lidc_agent.client.samples.mate_params import mate_params
from lidc_agent.client.samples.patterns import read_patterns
from lidc_agent.client.samples.sample import Sample
from lidc_agent.client.samplesheets.rows import read_sheet
from lidc_agent.errors import UsageError
from lidc_agent.protocol.offer import Offer


def lake_patterns_in(each: Sequence[str]) -> list[str]:
    """The names that these can match must be listed before `read_samples` is called."""
    return [pattern for value in each if is_pattern(pattern := re.sub(r"^\w+=", "", value))]


def read_samples(
    each: Sequence[str],
    offer: Offer,
    given: Collection[str],
    warn: Callable[[str], None],
    columns: Sequence[str] = (),
    in_lake: LakeNames | None = None,
) -> list[Sample]:
    """Leaves it to the caller to check the values against the app, and that the files exist. Blocks.

    `given` names the parameters on the command line, and `columns` are the `NAME=HEADER` words of `--column`.
    `warn` gets whole lines for the user, both warnings and notes.
    """
    sheets = [value for value in each if _is_sheet(value, offer)]
    if columns and not sheets and any(MAGIC.search(value) or "=" in value for value in each):
        raise UsageError("--column names a column of a sheet, and --each gives patterns; leave it out")
    if sheets and len(each) > 1:
        raise UsageError(
            f"--each {quote(sheets[0])} is read as a sheet, which goes with no other --each; "
            "give one sheet, or only patterns such as 'KEY=reads/*.fa'"
        )
    if sheets:
        samples = read_sheet(Path(os.path.expanduser(sheets[0])), offer, given, warn, columns)
    else:
        samples = read_patterns(each, offer, given, warn, in_lake or LakeNames())
    _check_shared_mate(samples, offer, given)
    check_crossed_mates(samples, offer)
    return samples


def _check_shared_mate(samples: list[Sample], offer: Offer, given: Collection[str]) -> None:
    """One file on the command line cannot be the mate of several samples' reads."""
    given_keys = {find_param(offer, name) for name in given}
    reads: dict[tuple[str, str], set[tuple[str, ...]]] = {}
    for sample in samples:
        for own, files in sample.params.items():
            for pair in mate_params(offer, files):
                other = pair[0] if own == pair[1] else pair[1]
                if own in pair and other in given_keys and other not in sample.params:
                    reads.setdefault((own, other), set()).add(files)
    for (own, other), distinct in reads.items():
        if len(distinct) > 1:
            raise UsageError(
                f"{other!r} is on the command line, so {len(distinct):,} samples' {own!r} would have the same "
                f"mate; give {other!r} a pattern or a column of its own"
            )


def _is_sheet(value: str, offer: Offer) -> bool:
    key, equals, _ = value.partition("=")
    return not (equals and find_param(offer, key)) and os.path.isfile(os.path.expanduser(value))
