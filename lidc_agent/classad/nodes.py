"""One closure for each construct of the language, with the steps it costs and how deep it calls."""

from collections.abc import Callable, Sequence
from typing import Final, NamedTuple

from lidc_agent.classad.evaluation import Attributes, Code, Datum, Evaluation, Program, Record
from lidc_agent.classad.functions import FUNCTIONS
from lidc_agent.classad.functions.conversions import to_string
from lidc_agent.classad.limits import MAX_DEPTH_OF_EVAL, MAX_LENGTH, STEPS_PER_PARSED_BYTE, LimitExceeded
from lidc_agent.classad.operators import BINARY, UNARY
from lidc_agent.classad.values import ERROR, UNDEFINED, decode, failure, key_of, truth, weight

# These decide for themselves whether, and where, to evaluate their arguments.
LAZY_FUNCTIONS: Final = ("ifThenElse", "evalInEachContext", "countMatches", "eval")

_BY_KEY: Final = {name.lower(): function for name, function in FUNCTIONS.items()}
_KNOWN: Final = {*_BY_KEY, *(name.lower() for name in LAZY_FUNCTIONS)}


class Compiled(NamedTuple):
    code: Code
    steps: int
    height: int
    value: "Datum | None" = None  # of a constant
    attribute: tuple[str, bytes] | None = None  # the scope and key of a reference

    def program(self) -> Program:
        return Program(self.code, self.steps, self.height)


def _over(children: Sequence[Compiled], code: Code, steps: int = 1) -> Compiled:
    height = max((child.height for child in children), default=0)
    return Compiled(code, steps + sum(child.steps for child in children), height + 1)


def constant(value: Datum) -> Compiled:
    return Compiled(lambda state: value, weight(value), 1, value)


def reference(scope: str, key: bytes) -> Compiled:
    # Each is `state.read(state.find(scope, key), key)`, spelled out for the ads that are not nested.
    def in_target(state: Evaluation) -> Datum:
        slot = state.target.get(key, UNDEFINED)
        if type(slot) is Program:
            return state.run(slot, key, state.target, state.my, ())
        return slot

    def in_my(state: Evaluation) -> Datum:
        if state.nest:
            return state.read(state.find(scope, key), key)
        slot = state.my.get(key)
        if slot is None:
            return UNDEFINED if scope else in_target(state)
        if type(slot) is Program:
            return state.run(slot, key, state.my, state.target, ())
        return slot

    return Compiled(in_target if scope == "TARGET" else in_my, weight(key), 1, None, (scope, key))


def whole_ad(scope: str) -> Compiled:
    if scope == "TARGET":
        return _over((), lambda state: Record(state.target, state.my), 2)
    return _over((), lambda state: Record(state.my, state.target, state.nest), 2)


def record(fields: Sequence[tuple[str, Compiled]]) -> Compiled:
    attributes = Attributes()
    for name, node in fields:
        attributes[key_of(name)] = node.program()
        attributes.names[key_of(name)] = name

    def code(state: Evaluation) -> Datum:
        state.charge(len(state.nest) // 4)
        return Record(state.my, state.target, (attributes, *state.nest))

    return _over((), code, 4)


def list_of(items: Sequence[Compiled]) -> Compiled:
    values = tuple(item.value for item in items if item.value is not None)
    if len(values) == len(items):
        return _over(items, lambda state: values)._replace(value=values)
    codes = [item.code for item in items]
    return _over(items, lambda state: tuple([code(state) for code in codes]), 2)


def selection(operand: Compiled, key: bytes) -> Compiled:
    code = operand.code
    return _over([operand], lambda state: state.select(code(state), key), weight(key))


def subscript(operand: Compiled, index: Compiled) -> Compiled:
    operand_code, index_code = operand.code, index.code

    def code(state: Evaluation) -> Datum:
        container, position = operand_code(state), index_code(state)
        if type(container) is tuple and type(position) is int:
            return container[position] if 0 <= position < len(container) else ERROR
        if type(container) is Record and type(position) is bytes:
            return state.read(container, position.lower())
        return failure(container, position)

    return _over([operand, index], code)


def unary(symbol: str, operand: Compiled) -> Compiled:
    apply, code = UNARY[symbol], operand.code
    if operand.value is not None:
        return constant(apply(operand.value))
    return _over([operand], lambda state: apply(code(state)))


def chain(first: Compiled, rest: Sequence[tuple[str, Compiled]]) -> Compiled:
    """Operators of one precedence, applied from the left."""
    operands = [first, *(node for _, node in rest)]
    symbol, second = rest[0]
    if symbol in ("&&", "||"):
        return _over(operands, _logic([node.code for node in operands], decisive=symbol == "||"))
    left = first.code
    if len(rest) == 1:
        apply, right, value = BINARY[symbol], second.code, second.value
        if value is not None:
            return _over(operands, lambda state: apply(left(state), value))
        return _over(operands, lambda state: apply(left(state), right(state)))
    links = [(BINARY[symbol], node.code) for symbol, node in rest]

    def code(state: Evaluation) -> Datum:
        result = left(state)
        for apply, right in links:
            result = apply(result, right(state))
        return result

    return _over(operands, code, len(links))


def _logic(terms: Sequence[Code], decisive: bool) -> Code:
    neutral = not decisive

    def code(state: Evaluation) -> Datum:
        result: Datum = neutral
        for term in terms:
            value = term(state)
            if value is neutral:
                continue
            if value is decisive:
                return value
            value = truth(value)
            if value is UNDEFINED:
                result = value
            elif value is not neutral:
                return value
        return result

    return code


def conditional(branches: Sequence[tuple[Compiled, Compiled]], otherwise: Compiled) -> Compiled:
    pairs = [(condition.code, outcome.code) for condition, outcome in branches]
    last = otherwise.code

    def code(state: Evaluation) -> Datum:
        for condition, outcome in pairs:
            holds = truth(condition(state))
            if holds is not False:
                return outcome(state) if holds is True else holds
        return last(state)

    return _over([*(node for branch in branches for node in branch), otherwise], code)


def first_defined(choices: Sequence[Compiled]) -> Compiled:
    codes = [choice.code for choice in choices]

    def code(state: Evaluation) -> Datum:
        for choice in codes:
            if (value := choice(state)) is not UNDEFINED:
                return value
        return UNDEFINED

    return _over(choices, code)


def is_function(name: str) -> bool:
    return name.lower() in _KNOWN


def call(name: str, arguments: Sequence[Compiled]) -> Compiled:
    match name.lower(), arguments:
        case "ifthenelse", [condition, outcome, otherwise]:
            return conditional([(condition, outcome)], otherwise)
        case "evalineachcontext", [body, contexts]:
            return _in_each_context(body, contexts)
        case "countmatches", [body, contexts]:
            return _count_true(_in_each_context(body, contexts))
    function = _BY_KEY.get(name.lower())
    if function is None or not function.fewest <= len(arguments) <= function.most:
        return constant(ERROR)
    apply, codes = function.apply, [argument.code for argument in arguments]
    if len(codes) == 1:
        (only,) = codes
        return _over(arguments, lambda state: apply(state, only(state)), 4)
    if len(codes) == 2:
        first, second = codes
        return _over(arguments, lambda state: apply(state, first(state), second(state)), 4)
    return _over(arguments, lambda state: apply(state, *[code(state) for code in codes]), 4)


def evaluated(source: Compiled, compile_text: Callable[[str], Program | None]) -> Compiled:
    """`eval`. Parsing is paid for in steps, and the program runs on the steps and the depth that are left."""
    source_code = source.code

    def code(state: Evaluation) -> Datum:
        text = to_string(state, source_code(state))
        if not isinstance(text, bytes) or len(text) > MAX_LENGTH:
            return ERROR
        if state.depth > MAX_DEPTH_OF_EVAL:
            raise LimitExceeded
        state.charge(STEPS_PER_PARSED_BYTE * (4 + len(text)))
        if (program := compile_text(decode(text))) is None:
            return ERROR
        return state.run(program, b"ANONYMOUS%d" % state.depth, state.my, state.target, state.nest)

    return _over([source], code, 4)


def _in_each_context(body: Compiled, contexts: Compiled) -> Compiled:
    written, attribute, contexts_code = body.program(), body.attribute, contexts.code

    def code(state: Evaluation) -> Datum:
        ads = contexts_code(state)
        if not isinstance(ads, tuple):
            return failure(ads)
        program = written
        if attribute is not None:
            # An attribute that exists here stands for its expression, not for its value.
            slot = state.find(*attribute).attributes.get(attribute[1])
            if slot is not None:
                program = slot if isinstance(slot, Program) else constant(slot).program()
        state.charge(2 * len(ads))
        outer = state.context
        results: list[Datum] = []
        for ad in ads:
            if isinstance(ad, Record):
                state.context = ad.attributes
                # No attribute has this key, and it differs for each call in progress: never a cycle.
                key = b"ANONYMOUS%d" % state.depth
                results.append(state.run(program, key, ad.my, ad.target, ad.nest))
            else:
                results.append(failure(ad))
        state.context = outer
        return tuple(results)

    return _over([body, contexts], code, 8)


def _count_true(results: Compiled) -> Compiled:
    results_code = results.code

    def code(state: Evaluation) -> Datum:
        values = results_code(state)
        if isinstance(values, tuple):
            return sum(truth(value) is True for value in values)
        return 0 if values is UNDEFINED else ERROR

    return _over([results], code)
