"""Regular expressions on RE2, with compiling and searching paid for in steps.

RE2 searches in time linear in the text, but also in the compiled program, and a short pattern can
compile slowly or to a long program. The prices here cover the worst of each. They are paid whether or
not the pattern is cached, so a value never depends on what was evaluated before.
"""

import re
from functools import lru_cache
from typing import Any, Final

from lidc_agent.classad.evaluation import Evaluation
from lidc_agent.classad.limits import MAX_PATTERN_MEMORY_BYTES, LimitExceeded

_REPEAT_COUNT: Final = re.compile(rb"(?<=[{,])\d{1,4}(?=,?\})")
_ESCAPE: Final = re.compile(rb"\\(.)", re.DOTALL)
_LAYOUT: Final = re.compile(
    rb"( \\Q.*?(?:\\E|\Z) | \\. | \[\^?\]?(?: \[:\w++:\] | \\. | [^\]] )*+\]? ) | \s+ | \#[^\n]*",
    re.VERBOSE | re.DOTALL,
)


class Regexp:
    def __init__(self, compiled: Any) -> None:
        self._compiled = compiled
        self.size: int = compiled.programsize
        self.groups: int = compiled.groups

    def search(self, state: Evaluation, text: bytes, start: int = 0) -> Any:
        """RE2's match object, or None."""
        # Without room for a DFA, RE2 steps every instruction at every byte, copying the groups.
        work = (len(text) - start + 1) * (self.size + 4) * (self.groups + 16)
        state.charge(16 + self.groups + work // 512)
        return self._compiled.search(text, start)


def compile_regexp(state: Evaluation, pattern: bytes, options: bytes, capture: bool = False) -> Regexp | None:
    """None if the pattern is not valid."""
    state.charge(120 + 4 * len(pattern))
    flags = bytes(flag for flag in b"imsx" if flag in options)
    source, repeats = _prepared(pattern, flags)
    if source is None:
        return None
    state.charge(4 * repeats)
    regexp = _compiled(source, capture)
    if regexp is not None:
        # RE2 lays out a run of optional items in quadratic time.
        state.charge(regexp.size + regexp.size**2 // 256)
    return regexp


@lru_cache(maxsize=64)
def _prepared(pattern: bytes, flags: bytes) -> tuple[bytes | None, int]:
    """The pattern as RE2 is to see it, and the sum of its repeat counts, which RE2 unrolls."""
    if b"x" in flags:
        pattern, flags = _LAYOUT.sub(lambda found: found[1] or b"", pattern), flags.replace(b"x", b"")
    # Folding the case of one Unicode class takes over 10 ms, and strings are bytes in any case.
    if {b"p", b"P"}.intersection(_ESCAPE.findall(pattern)):
        return None, 0
    return b"(?%s)%s" % (flags, pattern) if flags else pattern, sum(map(int, _REPEAT_COUNT.findall(pattern)))


@lru_cache(maxsize=64)
def _compiled(source: bytes, capture: bool) -> Regexp | None:
    import re2

    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1
    options.max_mem = MAX_PATTERN_MEMORY_BYTES
    options.never_capture = not capture
    options.log_errors = False
    try:
        return Regexp(re2.compile(source, options))
    except re2.error as error:
        if "pattern too large" in str(error)[:20]:
            raise LimitExceeded from None
        return None
