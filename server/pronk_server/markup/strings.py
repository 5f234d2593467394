"""A schema's constraints on a string, for families that write strings with no quotes or escapes."""

import re

from llguidance import regex_to_lark

from pronk_server.markup.lark import ANYTHING, either
from pronk_server.markup.shapes import Node

_LEAP_YEAR = r"([0-9]{2}(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"([0-9]{{4}}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = r"([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_CLOCK})"
_HOURS = r"T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_LABEL = r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_ATOM = r"[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_OCTET = r"(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = r"[0-9a-fA-F]"
_GROUP = rf"{_HEX}{{1,4}}"
_URI_TEXT = rf"([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"


def _groups(fewest: int, most: int) -> str:
    """Groups of an IPv6 address."""
    return rf"({_GROUP}(:{_GROUP}){{{max(fewest - 1, 0)},{most - 1}}}){'' if fewest else '?'}" if most else ""


# The formats that llguidance enforces inside JSON, each in its usual spellings.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P(([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)({_HOURS})?|{_HOURS}|[0-9]+W)",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "email": rf"{_ATOM}(\.{_ATOM})*@{_LABEL}(\.{_LABEL})+",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "|".join([_groups(8, 8), *(f"{_groups(left, left)}::{_groups(0, 7 - left)}" for left in range(8))]),
    "uuid": rf"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:{_URI_TEXT}(#{_URI_TEXT})?",
}
_PATTERN_TOKEN = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*\]|.", re.DOTALL)


def string_constraints(option: Node) -> list[str]:
    """Terminals that a string must all match."""
    constraints = []
    if "minLength" in option or "maxLength" in option:
        most = int(option["maxLength"]) if "maxLength" in option else ""
        constraints.append(f"/(?s:.{{{int(option.get('minLength', 0))},{most}}})/")
    if "format" in option:
        constraints.append(_regex(FORMATS[option["format"]]))
    if "pattern" in option:
        constraints.append(either(map(_search, _branches(option["pattern"]))))
    return constraints


def _regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"


def _branches(pattern: str) -> list[list[str]]:
    """The tokens of each of a pattern's outermost alternatives."""
    branches: list[list[str]] = [[]]
    depth = 0
    for token in _PATTERN_TOKEN.findall(pattern):
        depth += (token == "(") - (token == ")")
        if token == "|" and depth == 0:
            branches.append([])
        else:
            branches[-1].append(token)
    return branches


def _search(tokens: list[str]) -> str:
    """A schema's pattern may match anywhere unless it is anchored, but a terminal must match all of its text."""
    starts, ends = tokens[:1] == ["^"], tokens[-1:] == ["$"]
    inside = tokens[starts : len(tokens) - ends]
    if "^" in inside or "$" in inside:
        raise ValueError("a pattern may be anchored only at its ends")
    return " ".join(["" if starts else ANYTHING, _regex(f"(?:{''.join(inside)})"), "" if ends else ANYTHING])
