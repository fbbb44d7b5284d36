"""Problems from records, whichever format held them.

A record is a tuple of pairs, so that a repeated key shows. A number is the bytes of its spelling, so that
the id 1.10 is not 1.1.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from qedflow.core.config.settings import InputSettings
from qedflow.core.problems.entries import InputFaults, RawProblem, check_count, quote
from qedflow.core.problems.keys import (
    INFORMAL_KEYS,
    PUBLISHED_ID_KEYS,
    SOLUTION_KEY,
    VAGUE_KEYS,
    Field,
    fields,
    keys_for,
    plain,
)
from qedflow.core.problems.lean_problems import looks_like_lean
from qedflow.core.problems.numbered import ASKS, SOLUTION
from qedflow.core.problems.problem import Language

Record = tuple[tuple[str, object], ...]
LIST_KEYS = ("problems", "questions", "items", "data")
SHAPE = '{"problems": [{"id": "p1", "latex": "..."}]}'
# The Open Proof Corpus keeps each problem inside a prompt, followed by a proof to judge.
_JUDGED = re.compile(r"^### Problem Statement:\n(.*?)\n### Model Solution:", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Misread:
    """Text that its format's syntax has changed. That matters only if it is a statement or an id."""

    fault: str
    fix: str


class Records:
    """Collects the entries of one file."""

    def __init__(
        self, where: str, faults: InputFaults, options: InputSettings, *, published_ids: bool
    ) -> None:
        """Without ``published_ids``, problems named by position stay so, since runs resume by id."""
        self.where, self.faults, self.keys = where, faults, keys_for(options)
        self.entries: list[RawProblem] = []
        self._options, self._published_ids = options, published_ids
        self._seen = 0
        self._solved: set[tuple[str, str]] = set()
        self._said: set[str] = set()

    def add_all(self, value: object, place: str) -> None:
        for id_, item in self._items(value):
            self._seen += 1
            self.add(item, id_, f"{place}, problem {self._seen}")

    def add(self, item: object, id_: str | None, place: str) -> None:
        latex = item
        if isinstance(item, tuple):
            found = [f for f in fields(item, self.keys.statement) if not isinstance(f.value, bytes)]
            if not found:
                fix = "Name the key that holds it with --statement-key"
                return self.skip(f"{place}: no statement was found (its keys: {_listed(item)})", fix)
            id_ = self._id(item, found[0], place) or id_
            latex = self._statement(item, found, place)
        if isinstance(latex, Misread):
            self.skip(f"{place}: {latex.fault}", latex.fix)
        elif latex is not None and not isinstance(latex, str):
            self.skip(f"{place}: the statement is not a string", f"The expected form is {SHAPE}")
        elif not self._is_another_solution(item, id_, latex):
            in_lean = any(it.value == Language.LEAN for it in fields(item, ("language",)))
            language = Language.LEAN if in_lean and looks_like_lean(latex or "") else Language.LATEX
            self.entries.append(RawProblem(place, id_, latex or "", from_record=True, language=language))
        return None

    def skip(self, fault: str, fix: str) -> None:
        self.faults.report(fault, fix=fix, repair="It is left out")

    def _items(self, value: object) -> Iterator[tuple[str | None, object]]:
        """Each would-be problem in a top-level value, with its key where problems are keyed by id."""
        statement = self.keys.statement
        lists = [field for field in fields(value, LIST_KEYS) if isinstance(field.value, list | tuple)]
        if lists and (lists[0].name == "problems" or not fields(value, statement)):
            groups = [group for name, _, group in lists if name == lists[0].name]
        elif isinstance(value, list) or (
            isinstance(value, tuple) and value and all(fields(inner, statement) for _, inner in value)
        ):
            groups = [value]
        else:
            groups = [[value]]
        for group in groups:
            assert isinstance(group, list | tuple)
            if fields(group, statement):
                group = [group]
            check_count(self._seen + len(group), self.where)
            yield from group if isinstance(group, tuple) else ((None, item) for item in group)

    def _statement(self, record: Record, found: list[Field], place: str) -> object:
        name, key, _ = found[0]
        latex = self._first(found, place)
        unread = [other.key for other in found if other.name != name and other.value and other.value != latex]
        if unread and name != "latex":
            self._say_once(
                f"the statement was read from {quote(key)}, and {quote(unread[0])} was ignored. "
                'Put the whole statement under "latex", or choose with --statement-key.'
            )
        if isinstance(latex, list):
            latex = _joined(latex)
        if not isinstance(latex, str):
            return latex
        if judged := "\n### Model Solution:" in latex and _JUDGED.search(latex):
            self._say_once(f"{quote(key)} holds a problem and a proof to judge. Only the problem was read.")
            return judged[1].strip()
        if name in VAGUE_KEYS and not self._options.statement_key and _is_a_solution(latex, record):
            return Misread(
                f"{quote(key)} seems to hold a solution (its keys: {_listed(record)})",
                "Name the key that holds the statement with --statement-key",
            )
        if name == "informalprefix":
            return latex.strip().removeprefix("/--").removesuffix("-/").strip()
        # OlympiadBench keeps what several questions share apart from them.
        context = fields(record, ("context",)) if fields(record, ("subfield",)) else []
        if context and isinstance(shared := context[0].value, str) and shared.strip():
            self._say_once(f"{quote(context[0].key)} was put before {quote(key)}.")
            return f"{shared}\n\n{latex}"
        return latex

    def _id(self, record: Record, statement: Field, place: str) -> str | None:
        given = self._first(fields(record, self.keys.id), place)
        if given is None and (wanted := self._options.id_key):
            fault = f"{place}: it has no {quote(wanted)} (its keys: {_listed(record)})"
            self.faults.report(fault, fix="Check --id-key", repair="The problem is named by its position")
        elif given is None:
            # In {"problem": 3, "statement": "..."} the number is the id.
            given = next((f.value for f in fields(record, ("problem",)) if isinstance(f.value, bytes)), None)
        if given is None and not self._options.id_key and (published := fields(record, PUBLISHED_ID_KEYS)):
            if self._published_ids or self._options.statement_key or statement.name in INFORMAL_KEYS:
                given = published[0].value
            else:
                self._say_once(f"to take the ids from {quote(published[0].key)}, name it with --id-key.")
        if isinstance(given, bytes):
            return given.decode()
        if given is None or isinstance(given, str):
            return given
        self.faults.report(
            f"{place}: the id is neither a string nor a number",
            fix='Write it like "id": "p1"',
            repair="The problem is named by its position",
        )
        return None

    def _first(self, found: list[Field], place: str) -> object:
        if not found:
            return None
        name, key, value = found[0]
        if any(other == name and rival != value for other, _, rival in found[1:]):
            self.faults.report(
                f"{place}: the key {quote(key)} is given twice, with different values",
                fix="Keep one, or give each problem an object of its own",
                repair="The first is used",
            )
        return value

    def _is_another_solution(self, item: object, id_: str | None, latex: str | None) -> bool:
        """A set of graded proofs repeats a problem for each of them."""
        if not (id_ and latex and fields(item, ("solution", "solutions"))):
            return False
        if repeated := (id_, latex) in self._solved:
            self._say_once("a problem that is repeated with the same id and statement was read once.")
        self._solved.add((id_, latex))
        return repeated

    def _say_once(self, warning: str) -> None:
        if warning not in self._said:
            self._said.add(warning)
            self.faults.warnings.append(f"{self.where}: {warning}")


def _joined(parts: list[object]) -> object:
    """The text of a list of lines, or of a chat that asks for a proof to be judged."""
    if all(isinstance(part, str) for part in parts):
        return "\n".join(str(part).removesuffix("\n") for part in parts)
    said = (field.value for part in parts for field in fields(part, ("content",)))
    judging = (text for text in said if isinstance(text, str) and _JUDGED.search(text))
    return next(judging, None) or next((part for part in parts if isinstance(part, Misread)), parts)


def _is_a_solution(text: str, record: Record) -> bool:
    """It opens as one, is labelled as one, or asks nothing while another field does."""
    others = {plain(key): value for key, value in record if isinstance(value, str) and value != text}
    if SOLUTION.match(text.lstrip()) or text.lstrip().startswith(("\\begin{proof}", "\\begin{solution}")):
        return True
    if any(SOLUTION_KEY.fullmatch(plain(others.get(key, ""))) for key in ("type", "kind", "role")):
        return True
    remarks = ("note", "notes", "comment", "comments", "hint", "title", "instructions", "source", "url")
    rivals = (
        value for key, value in others.items() if key not in remarks and not SOLUTION_KEY.fullmatch(key)
    )
    return not ASKS.search(text) and any(" " in value and ASKS.search(value) for value in rivals)


def _listed(record: Record) -> str:
    return ", ".join(quote(key) for key, _ in record[:30]) or "none"
