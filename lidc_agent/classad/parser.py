"""The grammar. It compiles as it reads, and notes the attributes and functions that the text names.

    expression  = binary { "?" expression ":" binary }
    binary      = unary { operator unary }                  by _PRECEDENCE
    unary       = ("-" | "+" | "!" | "~") unary | postfix { "?:" postfix }
    postfix     = primary { "." name | "[" expression "]" }
    primary     = literal | name | name "(" items ")" | "(" expression ")"
                | "{" items "}" | "[" { name "=" expression ";" } "]"

A run of operators of one precedence becomes one node, so a long chain is not a deep one.
"""

from typing import Final

from lidc_agent.classad import nodes
from lidc_agent.classad.evaluation import Program
from lidc_agent.classad.lexer import ExpressionError, Token, error_at, tokenize
from lidc_agent.classad.limits import MAX_NESTING
from lidc_agent.classad.nodes import Compiled
from lidc_agent.classad.operators import UNARY
from lidc_agent.classad.times import read_abs_time, read_rel_time
from lidc_agent.classad.values import ERROR, INT_MAX, INT_MIN, decode, key_of

_LEVELS: Final = (
    "||",
    "&&",
    "|",
    "^",
    "&",
    "== != =?= =!= is isnt",
    "< <= > >=",
    "<< >> >>>",
    "+ -",
    "* / %",
)
_PRECEDENCE: Final = {symbol: level for level, symbols in enumerate(_LEVELS) for symbol in symbols.split()}
_SCOPES: Final = {"my": "MY", "self": "MY", "target": "TARGET", "other": "TARGET"}

_HINTS: Final = {
    "=": "Write == to compare.",
    "and": "Write && for 'and'.",
    "or": "Write || for 'or'.",
    "not": "Write ! for 'not', and isnt for 'is not'.",
    "in": "Write member(x, {1, 2}) for 'in'.",
    **dict.fromkeys(("kb", "mb", "gb", "tb", "kib", "mib", "gib", "tib"), "Numbers take no unit."),
}
_NO_DATE: Final = 'this is not a date. Write it like "2030-06-30" or "2030-06-30T18:00:00+02:00".'
_NO_LENGTH: Final = 'this is not a length of time. Write it like "1d 12h" or "1+12:00:00".'
_TOO_DEEP: Final = f"nested more than {MAX_NESTING} deep. Move a part of it into an attribute."


class Parser:
    def __init__(self, text: str) -> None:
        self.references: list[tuple[str, str]] = []
        self.unknown_functions: list[str] = []
        self.functions: set[str] = set()
        self._text = text
        self._tokens = list(tokenize(text))
        self._position = 0
        self._nesting = 0

    def program(self) -> Program:
        node = self._expression()
        self._expect("end", "an operator")
        return node.program()

    def _expression(self) -> Compiled:
        branches = []
        node = self._binary(0)
        while self._accept("?"):
            self._enter()
            branches.append((node, self._expression()))
            self._nesting -= 1
            self._expect(":")
            node = self._binary(0)
        return self._checked(nodes.conditional(branches, node)) if branches else node

    def _binary(self, lowest: int) -> Compiled:
        self._enter()
        node = self._unary()
        while (level := _PRECEDENCE.get(self._next.kind, -1)) >= lowest:
            rest = []
            while _PRECEDENCE.get(self._next.kind) == level:
                rest.append((self._take().kind, self._binary(level + 1)))
            node = self._checked(nodes.chain(node, rest))
        self._nesting -= 1
        return node

    def _unary(self) -> Compiled:
        if self._next.kind in UNARY:
            symbol = self._take().kind
            if symbol == "-" and self._next.text == str(-INT_MIN):
                self._tokens[self._position] = self._next._replace(value=INT_MIN)
            self._enter()
            operand = self._unary()
            self._nesting -= 1
            return self._checked(nodes.unary(symbol, operand))
        choices = [self._postfix()]
        while self._next.kind == "?" and self._tokens[self._position + 1].kind == ":":
            self._position += 2
            choices.append(self._unary() if self._next.kind in UNARY else self._postfix())
        return self._checked(nodes.first_defined(choices)) if len(choices) > 1 else choices[0]

    def _postfix(self) -> Compiled:
        node = self._checked(self._primary())
        while True:
            if self._accept("."):
                node = self._checked(nodes.selection(node, key_of(self._name())))
            elif self._accept("["):
                node = self._checked(nodes.subscript(node, self._expression()))
                self._expect("]")
            else:
                return node

    def _primary(self) -> Compiled:
        if self._accept("("):
            node = self._expression()
            self._expect(")")
            return node
        if self._accept("{"):
            return nodes.list_of(self._items("}"))
        if self._accept("["):
            return self._record()
        if self._next.kind == "name":
            name = self._take().text
            return self._call(name) if self._accept("(") else self._reference(name)
        token = self._expect("literal", "a value")
        if isinstance(token.value, int) and token.value > INT_MAX:
            raise error_at(self._text, token.offset, "this integer does not fit in 64 bits. Write a real.")
        return nodes.constant(token.value)

    def _reference(self, name: str) -> Compiled:
        scope = _SCOPES.get(name.lower(), "")
        if scope and self._accept("."):
            name = self._name()
        elif name.lower() == "currenttime":
            # In HTCondor an attribute can hide it. Here a job could then choose the time that a policy sees.
            self.functions.add("time")
            return nodes.call("time", ())
        elif name.upper() == scope:
            match self._tokens[self._position : self._position + 3]:
                case [Token("["), Token(value=bytes(quoted)), Token("]")]:
                    self.references.append((scope, decode(quoted)))
            return nodes.whole_ad(scope)
        else:
            scope = ""
        self.references.append((scope, name))
        return nodes.reference(scope, key_of(name))

    def _call(self, name: str) -> Compiled:
        if not nodes.is_function(name):
            self.unknown_functions.append(name)
            self._items(")")
            return nodes.constant(ERROR)
        self.functions.add(name.lower())
        offset, arguments = self._next.offset, self._items(")")
        match name.lower(), arguments:
            case "eval", [source]:
                return nodes.evaluated(source, _compile)
            case "abstime", [Compiled(value=bytes(text))] if read_abs_time(text, 0) is ERROR:
                raise error_at(self._text, offset, _NO_DATE)
            case "reltime", [Compiled(value=bytes(text))] if read_rel_time(text) is ERROR:
                raise error_at(self._text, offset, _NO_LENGTH)
        return nodes.call(name, arguments)

    def _items(self, closer: str) -> list[Compiled]:
        if self._accept(closer):
            return []
        items = [self._expression()]
        while self._accept(","):
            items.append(self._expression())
        self._expect(closer, f"',' or '{closer}'")
        return items

    def _record(self) -> Compiled:
        start = len(self.references)
        fields = []
        while not self._accept("]"):
            name = self._expect("name", "an attribute's name (a list is written {1, 2})").text
            self._expect("=")
            fields.append((name, self._expression()))
            if self._next.kind != "]":
                self._expect(";", "';' or ']'")
            while self._accept(";"):
                pass
        own = {key_of(name) for name, _ in fields}
        self.references[start:] = [
            (scope, name)
            for scope, name in self.references[start:]
            if scope == "TARGET" or key_of(name) not in own
        ]
        return nodes.record(fields)

    @property
    def _next(self) -> Token:
        return self._tokens[self._position]

    def _take(self) -> Token:
        self._position += 1
        return self._tokens[self._position - 1]

    def _accept(self, kind: str) -> bool:
        found = self._next.kind == kind
        self._position += found
        return found

    def _expect(self, kind: str, wanted: str = "") -> Token:
        if self._next.kind != kind:
            raise self._unexpected(wanted or repr(kind))
        return self._take()

    def _name(self) -> str:
        return self._expect("name", "an attribute's name").text

    def _unexpected(self, wanted: str) -> ExpressionError:
        token = self._next
        found = "the end" if token.kind == "end" else repr(token.text[:30])
        # `not` parses as an attribute, so the mistake shows one token late.
        after_not = self._position > 0 and self._tokens[self._position - 1].text.lower() == "not"
        hint = _HINTS.get("not" if after_not else token.text.lower(), "")
        return error_at(self._text, token.offset, f"expected {wanted}, found {found}. {hint}".rstrip())

    def _enter(self) -> None:
        self._nesting += 1
        if self._nesting > MAX_NESTING:
            raise error_at(self._text, self._next.offset, _TOO_DEEP)

    def _checked(self, node: Compiled) -> Compiled:
        # `x[0][0]...` grows deeper without the parser recursing.
        if node.height > MAX_NESTING:
            raise error_at(self._text, self._next.offset, _TOO_DEEP)
        return node


def _compile(text: str) -> Program | None:
    try:
        return Parser(text).program()
    except ExpressionError:
        return None
