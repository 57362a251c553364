"""The built-in functions, by the name that the manual gives them."""

from typing import Final

from lidc_agent.classad.functions import (
    conversions,
    dates,
    lists,
    numbers,
    patterns,
    string_lists,
    strings,
    versions,
)
from lidc_agent.classad.functions.signature import Function

FUNCTIONS: Final[dict[str, Function]] = {
    **conversions.FUNCTIONS,
    **dates.FUNCTIONS,
    **lists.FUNCTIONS,
    **numbers.FUNCTIONS,
    **patterns.FUNCTIONS,
    **string_lists.FUNCTIONS,
    **strings.FUNCTIONS,
    **versions.FUNCTIONS,
}
