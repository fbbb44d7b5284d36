"""Lean files as problems: each theorem with ``sorry``, after the definitions that come before it."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from qedflow.core.errors import InputError
from qedflow.core.lean.commands import Command, code_of, commands_of, joined
from qedflow.core.problems.entries import MOST_BYTES, InputFaults, RawProblem, check_count
from qedflow.core.problems.problem import Language
from qedflow.core.text import read_text

_LAKE_FILES = ("lakefile.lean", "lakefile.toml")
_LEAN_3 = re.compile(r"^\s*(?:open_locale\b|begin\s*$)|:=\s*begin\b", re.MULTILINE)
_CHANGES_MEANING = re.compile(
    r"instance|variable|include|notation3?|infix[lr]?|prefix|postfix|macro(_rules)?"
)
"""Without such a command, a statement could still compile and say something else."""
_LEFT_OUT = "The comment after an answer's sorry may give the answer away, so it is left out."


def is_lake_project(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _LAKE_FILES)


def lean_files(folder: Path) -> Iterator[Path]:
    """At any depth, without Lake's own files, its packages, or the output of a run."""
    for place, folders, names in os.walk(folder):
        here = Path(place)
        folders[:] = [
            name
            for name in folders
            if not (
                name.startswith(".") or name == "lake-packages" or (here / name / "state/run.lock").exists()
            )
        ]
        yield from (here / name for name in names if is_lean_file(here / name))


def is_lean_file(path: Path) -> bool:
    named = path.suffix.lower() == ".lean" and path.name not in _LAKE_FILES and path.name[0] not in ".#"
    return named and (path.is_file() or not path.exists())


def looks_like_lean(text: str) -> bool:
    """For text with no file name."""
    return any(it.is_open and ":=" in it.code for it in commands_of(text))


def read_lean_files(paths: Sequence[Path], faults: InputFaults) -> list[RawProblem]:
    """A file with nothing to prove is a library's. Ids that two files share begin with the file's name."""
    found: list[tuple[Path, RawProblem]] = []
    for path in paths:
        try:
            found += [(path, entry) for entry in read_lean(read_text(path, MOST_BYTES), path, faults)]
        except InputError as error:
            if not faults.repair:
                raise
            faults.warnings.append(f"{error} It is left out.")
        check_count(len(found), str(path.parent))
    uses = Counter(entry.id for _, entry in found)
    return [
        replace(it, id=f"{path.parent.name if it.id == path.stem else path.stem}.{it.id}")
        if uses[it.id] > 1
        else it
        for path, it in found
    ]


def read_lean(text: str, path: Path, faults: InputFaults) -> list[RawProblem]:
    """The only problem of a file has the file's name. Several have their theorems' names."""
    commands = commands_of(text.replace("\r\n", "\n").replace("\r", "\n"))
    goals = [index for index, command in enumerate(commands) if command.is_open]
    if goals and _LEAN_3.search(code_of(text)):
        raise InputError(
            f"{path} is written in Lean 3, and qedflow works with Lean 4. Give a Lean 4 version."
        )
    check_count(len(goals), str(path))
    if lines := [str(it.line) for it in commands if it.kind == "example" and it.has_sorry]:
        faults.warnings.append(
            f"{path}, line {', '.join(lines[:5])}: an example has no name for Lean to check, so it is not "
            "read as a problem. Make it a theorem."
        )
    commands = [_without_given_answer(command, faults) for command in commands]
    entries = []
    for index in goals:
        goal, scopes = commands[index], _open_scopes(commands[:index])
        name = ".".join((*(it.name for it in scopes if it.kind == "namespace"), goal.name))
        ends = [f"end {scope.name}".strip() for scope in reversed(scopes)]
        statement = joined([*(it.text for it in _needed(commands[:index], goal)), goal.text, *ends])
        entries.append(
            RawProblem(
                f"{path}, theorem {name}",
                path.stem if len(goals) == 1 else name,
                statement,
                from_record=True,
                language=Language.LEAN,
            )
        )
    return entries


def _without_given_answer(command: Command, faults: InputFaults) -> Command:
    """PutnamBench writes each answer in a comment under its ``sorry``."""
    end = len(command.code.rstrip())
    if not command.is_answer or not command.text[end:].strip():
        return command
    if _LEFT_OUT not in faults.warnings:
        faults.warnings.append(_LEFT_OUT)
    return replace(command, text=f"{command.text[:end]}\n\n", code=f"{command.code[:end]}\n\n")


def _needed(before: Sequence[Command], goal: Command) -> list[Command]:
    """Without the other problems, their answers, and what rests on those, unless the goal needs them."""
    used = [goal]
    for command in reversed(before):
        uses = Command.names if command.is_theorem else Command.mentions
        if _CHANGES_MEANING.fullmatch(command.kind) or any(uses(user, command) for user in used):
            used.append(command)
    kept: list[Command] = []
    dropped: list[Command] = []
    for command in before:
        is_other = command.is_open or command.is_answer or command.kind == "example" or "#" in command.kind
        is_scope = command.kind in ("import", "namespace", "section", "end", "open")
        rests_on_other = not is_scope and not is_other and any(map(command.mentions, dropped))
        (dropped if (is_other or rests_on_other) and command not in used else kept).append(command)
    return kept


def _open_scopes(commands: Sequence[Command]) -> list[Command]:
    scopes: list[Command] = []
    for command in commands:
        if command.kind in ("namespace", "section", "mutual"):
            scopes.append(command)
        elif command.kind == "end" and scopes:
            scopes.pop()
    return scopes
