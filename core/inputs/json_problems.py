"""Problems in JSON or JSON Lines."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from qedflow.core.inputs.backslashes import double_invalid_escapes
from qedflow.core.inputs.entries import (
    ID_KEYS,
    MOST_PROBLEMS,
    STATEMENT_KEYS,
    Entry,
    Faults,
    check_count,
    quote,
)

_LIST_KEYS = ("problems", "questions", "items", "data")
_SHAPE = '{"problems": [{"id": "p1", "latex": "..."}]}'
_MOST_BREAKS = 100

# An object stays a tuple of pairs, so that a repeated key shows; a number stays the bytes of its
# spelling, so that the id 1.10 is not 1.1. Line breaks typed inside a string are taken as meant.
_DECODER = json.JSONDecoder(
    object_pairs_hook=tuple, parse_int=str.encode, parse_float=str.encode, strict=False
)
_VALUE = re.compile(r"[^\s,\ufeff]")
_OBJECT = re.compile(r'\{\s*"')
_OPENING = re.compile(r'\s*(?:\[\s*)?(?:\{\s*"[^"\n]*"\s*:)|\s*\[\s*"')
_LINE = re.compile(r"\S[^\n]*")
_TRAILING_COMMA = re.compile(r'("(?:[^"\\]++|\\.)*+(?:"|\\?\Z))|,(?=\s*+[\]}])', re.DOTALL)


def looks_like_json(text: str) -> bool:
    return bool(_OPENING.match(text))


def json_entries(text: str, where: str, faults: Faults) -> list[Entry]:
    reader = _Reader(where, faults)
    if not _is_json_lines(text):
        reader.read(text, None)
        return reader.entries
    number, counted = 1, 0
    for index, line in enumerate(_LINE.finditer(text), 1):
        check_count(index, where)
        number += text.count("\n", counted, line.start())
        counted = line.start()
        reader.read(line[0], number)
    return reader.entries


def _is_json_lines(text: str) -> bool:
    """Read line by line, one broken line cannot take its neighbours with it."""
    lines = [match[0].rstrip() for match in islice(_LINE.finditer(text), MOST_PROBLEMS)]
    if len(lines) < 2 or not lines[0].startswith("{") or lines[0].endswith(("[", "{", ":")):
        return False
    starts = sum(line.lstrip("\ufeff").startswith("{") for line in lines)
    return starts > len(lines) / 2 and not lines[-1].startswith("]") and '"problems"' not in lines[0]


class _Reader:
    def __init__(self, where: str, faults: Faults) -> None:
        self.entries: list[Entry] = []
        self._where = where
        self._faults = faults
        self._seen = 0
        self._invalid_escapes: dict[str, str] = {}

    def read(self, source: str, line: int | None) -> None:
        place = self._where if line is None else f"{self._where}, line {line}"
        values, error = self._parse(source)
        if isinstance(error, json.JSONDecodeError) and error.msg.startswith("Invalid \\"):
            source = self._double_escapes(source)
            values, error = self._parse(source)
        if error is not None:
            self._faults.report(
                self._describe(error, line),
                fix=f"Correct it there; the expected form is {_SHAPE}",
                repair="Only the problems that can still be made out are kept",
            )
            values = self._salvage(self._double_escapes(source))
        for value in values:
            for id_, item in self._items(value):
                self._seen += 1
                self._add(item, id_, f"{place}, problem {self._seen}")

    def _parse(self, source: str) -> tuple[list[object], json.JSONDecodeError | RecursionError | None]:
        values: list[object] = []
        end = 0
        while start := _VALUE.search(source, end):
            try:
                value, end = _DECODER.raw_decode(source, start.start())
            except (json.JSONDecodeError, RecursionError) as error:
                return values, error
            values.append(value)
            check_count(len(values), self._where)
        return values, None

    def _double_escapes(self, source: str) -> str:
        source, mended = double_invalid_escapes(source)
        for literal, escape in mended:
            # A literal that the end of the file cut short is reported as broken JSON instead.
            with suppress(json.JSONDecodeError):
                self._invalid_escapes[_DECODER.decode(literal)] = escape
        return source

    def _describe(self, error: json.JSONDecodeError | RecursionError, line: int | None) -> str:
        if isinstance(error, RecursionError):
            return f"{self._where}{f', line {line}' if line else ''}: the JSON is nested too deeply"
        rest = error.doc[error.pos : error.pos + 2]
        cause = error.msg.removesuffix(" at").removesuffix(" starting").lower()
        if not rest:
            cause = "it ends too early"
        elif rest[0] in "“”„‘’'":
            cause = f'it has {rest[0]} where JSON needs a straight double quote, "'
        elif rest == "``":
            cause = "remove the Markdown code fence"
        elif rest in ("//", "/*") or rest[0] == "#":
            cause = "JSON has no comments"
        elif rest[0] in "]}" and error.doc[: error.pos].rstrip().endswith(","):
            cause = "a comma comes before the closing bracket"
        elif "delimiter" in cause:
            cause += '; a quote inside a string is written \\"'
        return f"{self._where}, line {line or error.lineno}, column {error.colno}: not valid JSON ({cause})"

    def _salvage(self, source: str) -> list[object]:
        """The whole document if stray commas were its only fault, or else each problem that is whole."""
        source = _TRAILING_COMMA.sub(lambda match: match[1] or "", source)
        values, error = self._parse(source)
        if error is None:
            return values
        values, end, breaks = [], 0, 0
        while breaks < _MOST_BREAKS and (start := _OBJECT.search(source, end)):
            try:
                value, end = _DECODER.raw_decode(source, start.start())
            except (json.JSONDecodeError, RecursionError):
                end, breaks = start.end(), breaks + 1
                continue
            if _fields(value, (*STATEMENT_KEYS, *_LIST_KEYS)):
                values.append(value)
                check_count(len(values), self._where)
        return values

    def _items(self, value: object) -> Iterator[tuple[str | None, object]]:
        """Each would-be problem in a top-level value, with its key where problems are keyed by id."""
        lists = [field for field in _fields(value, _LIST_KEYS) if isinstance(field[2], list | tuple)]
        if lists and (lists[0][0] == "problems" or not _fields(value, STATEMENT_KEYS)):
            groups = [group for name, _, group in lists if name == lists[0][0]]
        elif isinstance(value, list) or _keyed_by_id(value):
            groups = [value]
        else:
            groups = [[value]]
        for group in groups:
            assert isinstance(group, list | tuple)
            if _fields(group, STATEMENT_KEYS):
                group = [group]
            check_count(self._seen + len(group), self._where)
            yield from group if isinstance(group, tuple) else ((None, item) for item in group)

    def _add(self, item: object, id_: str | None, place: str) -> None:
        latex = item
        if isinstance(item, tuple):
            given = self._first(_fields(item, ID_KEYS), place)
            # In {"problem": 3, "statement": "..."} the number is the id.
            fields = _fields(item, STATEMENT_KEYS)
            numbers = [value for name, _, value in fields if name == "problem" and isinstance(value, bytes)]
            fields = [field for field in fields if not isinstance(field[2], bytes)]
            if not fields:
                keys = ", ".join(quote(key) for key, _ in item[:8]) or "none"
                self._skip(f"{place}: no statement was found (its keys: {keys})")
                return
            id_ = self._id(numbers[0] if given is None and numbers else given, place) or id_
            latex = self._first(fields, place)
            unread = [key for name, key, value in fields if name != fields[0][0] and value and value != latex]
            if unread and fields[0][0] != "latex":
                self._faults.warn_of_unread(place, fields[0][1], unread[0])
            if isinstance(latex, list) and all(isinstance(part, str) for part in latex):
                escape = next(filter(None, map(self._invalid_escapes.get, latex)), None)
                latex = "\n".join(part.removesuffix("\n") for part in latex)
                if escape:
                    self._invalid_escapes[latex] = escape
        if latex is None or isinstance(latex, str):
            latex = latex or ""
            self.entries.append(Entry(place, id_, latex, True, self._invalid_escapes.get(latex)))
        else:
            self._skip(f"{place}: the statement is not a string")

    def _skip(self, fault: str) -> None:
        self._faults.report(fault, fix=f"The expected form is {_SHAPE}", repair="It is left out")

    def _first(self, fields: list[tuple[str, str, object]], place: str) -> object:
        if not fields:
            return None
        name, key, value = fields[0]
        if any(other == name and rival != value for other, _, rival in fields[1:]):
            self._faults.report(
                f"{place}: the key {quote(key)} is given twice, with different values",
                fix="Keep one, or give each problem an object of its own",
                repair="The first is used",
            )
        return value

    def _id(self, value: object, place: str) -> str | None:
        if isinstance(value, bytes):
            return value.decode()
        if value is None or isinstance(value, str):
            return value
        self._faults.report(
            f"{place}: the id is neither a string nor a number",
            fix='Write it like "id": "p1"',
            repair="The problem is named by its position",
        )
        return None


def _fields(value: object, names: tuple[str, ...]) -> list[tuple[str, str, object]]:
    """The name, the key as spelled and the value of each field that has one of the names, best first."""
    if not isinstance(value, tuple):
        return []
    plain = ((re.sub(r"[\s_-]", "", key).lower(), key, field) for key, field in value)
    return sorted((field for field in plain if field[0] in names), key=lambda field: names.index(field[0]))


def _keyed_by_id(value: object) -> bool:
    return isinstance(value, tuple) and bool(value) and all(_fields(v, STATEMENT_KEYS) for _, v in value)
