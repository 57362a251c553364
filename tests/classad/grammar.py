"""Random expressions, mostly well typed, that stay clear of the differences in docs/expressions.md."""

import re

MY = {
    "Cpus": "4",
    "Load": "0.25",
    "Owner": '"Alice"',
    "Sites": '"east, West,north"',
    "Urgent": "false",
    "Needs": '{"cuda", "MPI", 3}',
    "Both": "1",
    "Unset": "undefined",
    "Fits": "TARGET.Memory >= Cpus * 1024",
    "Loop": "(Back ?: 1) + 1",
    "Disk": '[Size = 80; Kind = "ssd"; Each = Size / Cpus; Far = Memory; Own = MY.Size; Its = TARGET.Both]',
}
TARGET = {
    "Memory": "65536",
    "Name": '"slot1@gpu07.east"',
    "Both": "2",
    "Unset": "7",
    "Share": "Memory / Cpus + Both + TARGET.Both",
    "Back": "(Loop ?: 10) * 2",
    "Broken": "1 / 0",
    "Sizes": "{1, 2.5, 8}",
    "Gpus": '{[Size = 40; Kind = "a100"], [Size = 80; Kind = "H100"]}',
}


def words(text):
    return text.split()


def quoted(*texts):
    return [f'"{text}"' for text in texts]


def calls(names, *argument_lists):
    return [f"{name}({arguments})" for name in names.split() for arguments in argument_lists]


# `<kind>` is replaced by one of the kind's leaves or, while depth is left, one of its rules.
LEAVES = {
    "bool": words("true false TRUE Urgent Fits MY.Fits other.Fits"),
    "small": words("0 1 2 3 -1 -2 5 7 -9 63 64 Cpus Both TARGET.Both self.Both Loop Back Disk.Each"),
    "tame": words("0 1 3 -4 2.5 -2.5 3.5 0.1 -0.0 1e-9 1000 3661 90000 -59 Load Share true")
    + quoted("12", " 4.7x", "-.5", "1e3", "0x1F", "0x.8p1", "1e", "+", "5."),
    "number": words("0 1 -1 2 17 0.0 2.5 .5 1e308 -1e308 1e-320 9007199254740993 9007199254740992.0")
    + words('9223372036854775807 -9223372036854775808 real("inf") real("-INF") real("nan") Memory Load'),
    "string": quoted("", "a", "A", "b", "_", "abc", "Banana", "true", "FALSE", "a@b@c", "é", "É", "a b")
    + quoted(r"q\"\\\t\101\q", "a,,b", ", a ,;b;; ,c", r"a\tb\nc", "west")
    + words("Owner Name Sites Disk.Kind"),
    "version": quoted(
        "1", "1.2", "1.10", "1.02", "1.002", "1.0", "1.00", "1.", "1.a", "1.2rc1", "10", "09", "é"
    ),
    "numerals": quoted("", "1", "1,2, 4", "1.5 2", "3;-4;+5", "1,x", "2e2,1", "7kb,1", " , "),
    "delimiters": quoted("", ",", ";", " ", ",;", ", ", "a", "@."),
    "pattern": quoted(
        "a", "^a", "[ab]+$", "(a)(n)?", "(a)|(b)", "B", r"\\d{2}", "^.$", "a b # c", "[ ,]+", "("
    )
    + quoted(r"\\w+?", "a.b|b.c", "^c", r"\\bw", "[[:upper:]]", "(?i)WEST", r"a\\ b", "é"),
    "options": quoted("", "i", "I", "m", "s", "x", "ix", "g", "f", "fgi"),
    "template": quoted("", "-", r"<\\0>", r"\\1\\1", r"\\2", r"\\\\0", r"\\x"),
    "comparison": quoted("<", "<=", "==", "!=", ">=", ">", "is", "isnt", "=?=", "IS"),
    "list": words("{} Needs Sizes TARGET.Gpus.Size Gpus.Kind"),
    "ad": words("Disk MY.Disk Gpus[0] Gpus[1] [Size=1;Both=Size+1] []"),
    "field": words("Size kind Each Far Own Its Cpus Both Missing"),
    "odd": words("undefined error Missing Unset TARGET.Unset MY.Memory TARGET.Cpus Broken true 1 2.5")
    + quoted("x", "2")
    + ['{1,"b\\n",0.5,{}}', "[bb=1;C=2;a=true]"],
    "operator": words("|| && | ^ & == != =?= =!= is isnt < <= > >= << >> >>> + - * / %"),
    "moment": calls("absTime", "0", "86399.9", "-5, 3600", "1709611628, -19800")
    + calls("absTime", *quoted("2024-02-29", "20301231", "2024-03-05 06:07", "2024-03-05T23:07:08+02:00"))
    + calls("absTime", *quoted("1999-12-31T23:59:59Z", "2024-03-05T06:07:08-0530")),
    "length": calls("relTime", "0", "5", "-65", "3600", "93784.5", "-90000", "Cpus"),
    "layout": quoted("", "%F %T", "%a %A %b %B %c", "%C %d %D %e %g %G %h", "%H %I %j %k %l %m %M %n %p %P")
    + quoted("%r %R %S %t %u %U %V %w %W", "%x %X %y %Y %% %q %-d é"),
    "source": quoted("1 + 2", "Cpus", "Memory", "TARGET.Both", "1 +", "", "[a = Cpus].a", "Fits", "Missing"),
    "timed": ["<moment>", "<length>"],
    "sign": ["", "", "", "-", "!", "~", "+"],
}
LEAVES["scalar"] = LEAVES["any"] = ["<bool>", "<small>", "<number>", "<string>"]
LEAVES["flat"] = ["<sign><small>", "<sign><small>", "<sign><bool>", "<tame>", "Missing ?: <small>"]

RULES = {
    "bool": [
        *(f"(<scalar> {symbol} <scalar>)" for symbol in words("=?= =!= is isnt")),
        *("(<any> == <any>)", "(<ad> =?= <any>)"),
        *(f"(<{k}> {s} <{k}>)" for k in ("number", "string") for s in words("== != < <= > >=")),
        *["(<bool> && <bool>)", "(<bool> || <bool>)", "(<bool> || <any> && <bool> || <bool>)", "(!<any>)"]
        * 3,
        *calls("isUndefined isError isBoolean isInteger isReal isString isList isClassAd", "<any>"),
        *calls("isAbstime isReltime bool", "<any>"),
        *calls("member identicalMember", "<any>, <list>"),
        *calls("anyCompare allCompare", "<comparison>, <list>, <scalar>"),
        *calls("versionLT versionLE versionEQ versionGE versionGT", "<version>, <version>"),
        "version_in_range(<version>, <version>, <version>)",
        *calls(
            "stringListMember stringListIMember stringListSubsetMatch stringListISubsetMatch"
            " stringListsIntersect",
            "<string>, <string>",
            "<string>, <string>, <delimiters>",
        ),
        *calls("regexp", "<pattern>, <string>", "<pattern>, <string>, <options>"),
        *calls("regexpMember", "<pattern>, <list>", "<pattern>, split(<string>), <options>"),
        *calls(
            "stringList_regexpMember", "<pattern>, <string>", "<pattern>, <string>, <delimiters>, <options>"
        ),
    ],
    "number": [
        *(f"(<number> {symbol} <number>)" for symbol in words("+ - * / % & | ^ << >> >>>")),
        *("(<sign>(<number>))", "(<number> + <bool> - <number>)", "<small>", "<tame>", "real(<scalar>)"),
        *calls("int floor ceil ceiling round", "<tame>"),
        *calls("pow", "real(<number>), <number>", "<tame>, <tame> * 1.0", "3, <small> % 9"),
        *calls(
            "quantize", "<tame>, <tame>", "<number>, <tame> * 1.0", "<tame>, {<tame>, <tame>}", "<tame>, {}"
        ),
        *calls("sum avg min max", "<list>", "{<number>, <number>, <bool>}"),
        *calls("size", "<any>"),
        *calls("strcmp stricmp", "<scalar>, <scalar>"),
        *calls("versioncmp", "<version>, <version>"),
        *calls("stringListSize", "<string>", "<string>, <delimiters>"),
        *calls("stringListSum stringListAvg stringListMin stringListMax", "<numerals>", '<numerals>, ";,"'),
        *calls("countMatches", "Size > <tame>, Gpus", "Size < Cpus * 15, Gpus"),
    ],
    "string": [
        *calls("string toLower toUpper", "<scalar>"),
        *calls("strcat", "", "<scalar>, <scalar>", "<string>, <string>, <string>"),
        *calls("join", "<delimiters>, <scalar>, <scalar>", "<delimiters>, {<scalar>, <scalar>}", "Needs"),
        *calls("join", "", "<string>", "<string>, <string>"),
        *calls("substr", "<string>, <small>", "<string>, <small>, <small>"),
        *calls("interval", "<tame>"),
        *calls(
            "regexps replace replaceAll",
            "<pattern>, <string>, <template>",
            "<pattern>, <string>, <template>, <options>",
        ),
    ],
    "version": ["strcat(<version>, <version>)"],
    "list": [
        *("{<scalar>}", "{<any>, <any>}", "{<number>, <number>}", "{<string>, <string>, <string>}"),
        *calls("split", "<string>", "<string>, <delimiters>"),
        *calls("splitUserName splitSlotName", "<string>"),
        *("{<ad>, <ad>}.<field>", "evalInEachContext(Size * <tame>, Gpus)"),
    ],
    "scalar": ["<bool>", "<number>", "<string>", "(<bool> ? <scalar> : <scalar>)", "(<scalar> ?: <scalar>)"],
    "any": [
        *["<scalar>"] * 4,
        *("<list>", "<ad>", "(<list>)[<small>]", "(<ad>).<field>", '(<ad>)["size"]', 'TARGET["both"]'),
        *("ifThenElse(<any>, <any>, <any>)", "(<any> ? <any> : <bool> ? <any> : <any>)", "size(1, 2)"),
    ],
    "moment": [
        "(<moment> + <length>)",
        "(<length> + <moment>)",
        "(<moment> - <length>)",
        "absTime(<moment>)",
    ],
    "length": [
        *(
            "(<length> + <length>)",
            "(<length> - <length>)",
            "(-<length>)",
            "(+<length>)",
            "relTime(<length>)",
        ),
        *("(<length> * 2)", "(1.5 * <length>)", "(<length> / 4)", "(<length> / 2.5)"),
    ],
    "timed": [
        *("<moment>", "<length>", "(<moment> - <moment>)", "absTime(<length>)", "relTime(<moment>)"),
        *(f"(<{k}> {s} <{k}>)" for k in ("moment", "length") for s in words("== != < <= > >= =?= =!=")),
        *("(<moment> < <length>)", "(<moment> + 1)", "(<length> > 1)", "(<moment> && true)", "(-<moment>)"),
        *calls("string int real floor isAbstime isReltime splitTime", "<moment>", "<length>"),
        *calls("getYear getMonth getDayOfYear getDayOfMonth getDayOfWeek", "<moment>", "<length>"),
        *calls("getDays getHours getMinutes getSeconds", "<moment>", "<length>"),
        *("string(splitTime(<moment>))", "string(splitTime(<length>))", "interval(<length>)"),
        *calls("formatTime", "<moment>", "<moment>, <layout>", "splitTime(<moment>), <layout>"),
        *("member(<moment>, {<moment>, <moment>})", "eval(<source>)", "eval(<small>)"),
        *("isInteger(time())", "isAbstime(currentTime())", "isReltime(dayTime())", "timeZoneOffset()"),
    ],
    "flat": ["<flat> <operator> <flat>"] * 6 + ["<flat> ? <flat> : <flat>"],
}


def generate(random, kind, depth):
    if kind not in ("field", "operator", "sign", "flat", "odd") and random.random() < 0.07:
        return generate(random, "odd", 0)
    deeper = depth > 0 and kind in RULES and random.random() < 0.85
    form = random.choice(RULES[kind] if deeper else LEAVES[kind])
    below = depth if kind in ("any", "scalar") and re.fullmatch(r"<\w+>", form) else depth - 1
    return re.sub(r"<([a-z]+)>", lambda found: generate(random, found[1], below), form)
