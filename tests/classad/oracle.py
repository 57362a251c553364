"""HTCondor's evaluator as a program of its own, so that its crashes are not pytest's.

Reads {"my", "target", "expressions"} as JSON and prints one line of JSON for each expression.
"""

import json
import math
import os
import sys

TYPES = {bool: "bool", int: "int", float: "real", str: "string"}


def main():
    # Without htcondor2, classad2 has other scoping rules and fewer functions.
    os.environ["CONDOR_CONFIG"] = "ONLY_ENV"
    import htcondor2  # noqa: F401, I001
    import classad2

    request = json.load(sys.stdin)
    my, target = classad2.ClassAd(request["my"]), classad2.ClassAd(request["target"])

    def evaluate(text):
        return classad2.ExprTree(text).eval(my, target)

    def describe(text):
        # The bindings evaluate a list's items outside the match, so ask for each by itself.
        if evaluate(f"isList({text})") is True:
            items = [describe(f"({text})[{index}]") for index in range(evaluate(f"size({text})"))]
            return {"type": "list", "value": items}
        if evaluate(f"isClassAd({text})") is True:
            return {"type": "classad", "value": None}
        if evaluate(f"isAbstime({text})") is True:
            return {"type": "abstime", "value": evaluate(f"string({text})")}
        if evaluate(f"isReltime({text})") is True:
            return {"type": "reltime", "value": evaluate(f"real({text})")}
        try:
            value = evaluate(text)
        except UnicodeDecodeError as error:
            value = error.object.decode(errors="replace")
        if isinstance(value, classad2.Value):
            return {"type": value.name.lower(), "value": None}
        finite = not isinstance(value, float) or math.isfinite(value)
        return {"type": TYPES[type(value)], "value": value if finite else str(value)}

    for text in request["expressions"]:
        try:
            classad2.ExprTree(text)
        except classad2.ClassAdException:
            print(json.dumps("refused"), flush=True)
        else:
            print(json.dumps(describe(text)), flush=True)


if __name__ == "__main__":
    main()
