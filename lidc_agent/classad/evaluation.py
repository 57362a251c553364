"""The state of one evaluation: which ads are in scope, which attributes are being read, the steps left.

The language has no loops, so a program's steps are known when it is compiled and are paid on entry.
That price includes one pass over each string and list that the program holds. A function pays for
whatever it does beyond that.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias, final

from lidc_agent.classad.limits import BYTES_PER_STEP, MAX_DEPTH, MAX_STEPS, LimitExceeded
from lidc_agent.classad.times import AbsTime, RelTime
from lidc_agent.classad.values import ERROR, UNDEFINED, Special, weight

Datum: TypeAlias = "bool | int | float | bytes | AbsTime | RelTime | Special | tuple[Datum, ...] | Record"
Code: TypeAlias = Callable[["Evaluation"], Datum]

# A value with nothing left to evaluate: each ad in it has become a dict.
Settled: TypeAlias = (
    "bool | int | float | bytes | AbsTime | RelTime | Special | tuple[Settled, ...] | dict[str, Settled]"
)


@final
@dataclass(frozen=True, slots=True)
class Program:
    """A compiled expression, with the steps that it costs and how deep it nests."""

    code: Code
    steps: int
    height: int


Slot: TypeAlias = "Datum | Program"


class Attributes(dict[bytes, Slot]):
    """An ad's attributes by key, with `names` as they were spelled."""

    __slots__ = ("names",)

    def __init__(self) -> None:
        self.names: dict[bytes, str] = {}


@dataclass(slots=True, eq=False)
class Record:
    """An ad as a value: `my` itself, or the first of the `nest` of ads written inside it."""

    my: Attributes
    target: Attributes
    nest: tuple[Attributes, ...] = ()

    @property
    def attributes(self) -> Attributes:
        return self.nest[0] if self.nest else self.my

    def owner_of(self, key: bytes) -> "Record":
        """The innermost ad that has the attribute, or else the outermost."""
        for level, attributes in enumerate(self.nest):
            if key in attributes:
                return Record(self.my, self.target, self.nest[level:])
        return Record(self.my, self.target)


class Evaluation:
    __slots__ = ("context", "depth", "my", "nest", "now", "reading", "steps", "target")

    def __init__(self, my: Attributes, target: Attributes, program: Program, now: AbsTime | None) -> None:
        self.now = now
        self.my = my
        self.target = target
        self.nest: tuple[Attributes, ...] = ()
        # The ad that `evalInEachContext` is visiting: the one nested ad whose bare names reach the target.
        self.context: Attributes | None = None
        self.reading: tuple[tuple[int, bytes], ...] = ()
        self.steps = MAX_STEPS - program.steps
        self.depth = program.height

    def charge(self, steps: int) -> None:
        self.steps -= steps
        if self.steps < 0:
            raise LimitExceeded

    def run(
        self, program: Program, key: bytes, my: Attributes, target: Attributes, nest: tuple[Attributes, ...]
    ) -> Datum:
        """Evaluate the attribute `key` as seen from the ad that holds it."""
        reading, depth = self.reading, self.depth
        self.steps -= program.steps + 4 + len(reading) // 8
        if self.steps < 0 or depth + program.height >= MAX_DEPTH:
            raise LimitExceeded
        place = (id(nest[0] if nest else my), key)
        if place in reading:
            return UNDEFINED
        outer = self.my, self.target, self.nest
        self.my, self.target, self.nest = my, target, nest
        self.reading, self.depth = (*reading, place), depth + program.height + 1
        value = program.code(self)
        self.my, self.target, self.nest = outer
        self.reading, self.depth = reading, depth
        return value

    def read(self, record: Record, key: bytes) -> Datum:
        """An attribute of exactly this ad."""
        slot = record.attributes.get(key, UNDEFINED)
        if isinstance(slot, Program):
            return self.run(slot, key, record.my, record.target, record.nest)
        return slot

    def find(self, scope: str, key: bytes) -> Record:
        """The ad in which `scope.key` is to be read."""
        self.charge(4 + len(self.nest) // 4)
        if scope != "TARGET":
            owner = Record(self.my, self.target, self.nest).owner_of(key)
            confined = scope == "MY" or (self.nest and self.nest[0] is not self.context)
            if confined or key in owner.attributes:
                return owner
        return Record(self.target, self.my)

    def select(self, value: Datum, key: bytes) -> Datum:
        """`value.key`. On a list it selects from each item."""
        if isinstance(value, Record):
            self.charge(3 + len(value.nest) // 4)
            return self.read(value.owner_of(key), key)
        if isinstance(value, tuple):
            self._descend(len(value))
            selected = tuple([self.select(item, key) for item in value])
            self.depth -= 1
            return selected
        return UNDEFINED if value is UNDEFINED else ERROR

    def settle(self, value: Datum) -> Settled:
        settled: Settled
        if isinstance(value, tuple):
            self._descend(len(value))
            settled = tuple([self.settle(item) for item in value])
        elif isinstance(value, Record):
            names = value.attributes.names
            self._descend(16 + 8 * len(names) + sum(map(len, names)) // BYTES_PER_STEP)
            settled = {name: self.settle(self.read(value, key)) for key, name in names.items()}
        else:
            self.charge(weight(value))
            return value
        self.depth -= 1
        return settled

    def _descend(self, steps: int) -> None:
        self.charge(2 + steps)
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise LimitExceeded
