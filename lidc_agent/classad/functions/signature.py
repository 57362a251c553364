"""What a built-in function is.

It takes the evaluation and its arguments' values, and returns a value whatever their types. The
functions differ, for no deeper reason than that HTCondor's do, in what they make of `undefined`.
"""

from collections.abc import Callable
from typing import NamedTuple

from lidc_agent.classad.evaluation import Datum


class Function(NamedTuple):
    apply: Callable[..., Datum]
    fewest: int  # arguments; with fewer or more, the call is `error`
    most: int
