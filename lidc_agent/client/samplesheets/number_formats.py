"""A workbook's number as its format shows it. A sample called `2.10` is stored as 2.1 with the format `0.00`."""

import re
from decimal import Decimal

_LITERAL = r'(?:"[^"]*"|\\.|[ $()+:-])*'
_FORMAT = re.compile(
    rf"(?P<before>{_LITERAL})(?P<whole>[#,]*0[0,]*(?<!,)|#+)(\.(?P<places>0*#*))?(?P<after>{_LITERAL})"
)
# Colours, and the padding that lines up a column.
_LAYOUT = re.compile(r'("[^"]*"|\\.)|\[[a-z]+[0-9]*\]|[_*].', re.I)


def shown_number(plain: str, number_format: str) -> str | None:
    """None if the format hides some of the digits, or does more than add zeros and text."""
    if number_format.lower() in ("general", "@"):
        return plain
    number = Decimal(plain)
    sections = _LAYOUT.sub(r"\1", number_format).split(";")
    # Later sections are for negative numbers and for zero.
    has_own_section = (number < 0 and len(sections) > 1) or (number == 0 and len(sections) > 2)
    if has_own_section or not (found := _FORMAT.fullmatch(sections[0])):
        return None
    whole, _, fraction = f"{abs(number):f}".partition(".")
    whole, places = whole.lstrip("0").zfill(found["whole"].count("0")), found["places"] or ""
    if len(fraction) > len(places) or ("," in found["whole"] and len(whole) > 3):
        return None
    fraction = fraction.ljust(places.count("0"), "0")
    before, after = (re.sub(r'"([^"]*)"|\\(.)', r"\1\2", found[part]) for part in ("before", "after"))
    digits = f"{whole}.{fraction}" if fraction else whole
    return f"{'-' if number < 0 else ''}{before}{digits}{after}".strip() or None
