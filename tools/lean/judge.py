"""The Lean judge.

A file is compiled, which runs its code. A second process writes the result as text. Neither is believed:
the verdict is from a third, which reads only that text and the statement's (``checker/QedflowJudge.lean``).
"""

import asyncio
import os
import re
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from qedflow.core.config.settings import LeanSettings
from qedflow.core.errors import ConfigError
from qedflow.core.frozen import Frozen
from qedflow.core.lean.commands import INLINE_ANSWER, code_of
from qedflow.core.lean.results import STANDARD_AXIOMS, LeanAnswer, LeanFeedback, LeanOutcome, LeanVerdict
from qedflow.core.wording import listed
from qedflow.tools.lean.building import built_checker
from qedflow.tools.lean.installation import find_installation
from qedflow.tools.lean.processes import LeanProcesses, Ran, feedback_from
from qedflow.tools.sandbox.running import why_unavailable

SOUND_FROM = (4, 33, 1)
"""Earlier kernels have published faults."""

_COMPILED = ("Main.olean", "Main.olean.server", "Main.olean.private")
# Without this, formal-conjectures reads a yes-or-no `answer(sorry)` as True.
_COMPILE = ("--json", "-Dweak.google.answer=postpone", "Main.lean")
_EXPORT = b"import QedflowStatement\ndef main := Qedflow.exportMain\n"
_JUDGE = b"import QedflowJudge\nunsafe def main := Qedflow.judgeMain\n"
_RUN = ("--tstack=524288", "--run", "Run.lean")
_MOST_STATEMENTS = 16
_MOST_FAULTS = 5


class _Asked(Frozen):
    """What ``exportMain`` prints of a statement."""

    targets: tuple[str, ...]
    sorry_in_types: tuple[str, ...]
    unchecked: tuple[str, ...]
    prelude: bool


class _Findings(Frozen):
    """What ``judgeMain`` prints."""

    passed: tuple[str, ...]
    faults: tuple[tuple[str, str], ...]
    axioms: tuple[str, ...]
    answers: tuple[LeanAnswer, ...]


@dataclass(frozen=True)
class _Statement:
    text: bytes
    targets: tuple[str, ...]


class _NotVerifiedError(Exception):
    def __init__(self, outcome: LeanOutcome, reason: str, feedback: LeanFeedback | None = None) -> None:
        self.verdict = LeanVerdict(outcome=outcome, reason=reason, feedback=feedback)


class SandboxedLean:
    """Implements ``Lean``. Those with the same ``shared`` folder take turns, in whatever process."""

    def __init__(self, settings: LeanSettings, shared: Path | None = None) -> None:
        """Raises ``ConfigError`` if Lean, the project or the sandbox is not there."""
        self.installation = find_installation(settings.project, os.environ)
        if why := why_unavailable():
            raise ConfigError(f"Lean runs only in the sandbox. {why}")
        self._lean = LeanProcesses(self.installation, settings, shared)
        self._preparing = asyncio.Lock()
        self._checker: Path | None = None
        self._version = ""
        self._statements: dict[str, _Statement] = {}

    async def feedback(self, source: str) -> LeanFeedback:
        try:
            return feedback_from(await self._lean.run(_COMPILE, {"Main.lean": _as_file(source)}))
        except OSError as error:
            return LeanFeedback(compiles=False, ran=False, fault=f"Lean could not be run: {error}")

    async def judge(self, statement: str, proof: str) -> LeanVerdict:
        targets: tuple[str, ...] = ()
        try:
            given = await self._statement(statement)
            targets = given.targets
            verdict = await self._verdict(given, proof)
        except _NotVerifiedError as error:
            verdict = error.verdict
        except OSError as error:
            verdict = LeanVerdict(outcome=LeanOutcome.NOT_RUN, reason=f"The judge could not run: {error}")
        return verdict.model_copy(update={"theorems": targets, "version": self._version})

    async def _prepared(self) -> Path:
        async with self._preparing:
            if self._checker is None or not self._checker.is_dir():
                ran = await self._lean.run(["--version"], {})
                build = ran.finished.output.decode(errors="replace")
                if not (version := re.search(r"version (\d[^\s,]*)", build)):
                    raise OSError(f"{self.installation.program} does not start. {ran.fault}")
                self._version = version[1]
                self._checker = await built_checker(self._lean, build)
            return self._checker

    async def _compiled(self, source: str) -> Ran:
        return await self._lean.run(
            ["-o", _COMPILED[0], *_COMPILE], {"Main.lean": _as_file(source)}, _COMPILED
        )

    async def _exported(self, compiled: Ran, *arguments: str) -> Ran:
        files = compiled.files | {"Run.lean": _EXPORT}
        return await self._lean.run([*_RUN, *arguments], files, ["Main.text"], modules=await self._prepared())

    async def _statement(self, source: str) -> _Statement:
        if known := self._statements.get(source):
            return known
        await self._prepared()
        compiled = await self._compiled(source)
        feedback = feedback_from(compiled)
        if feedback.fault:
            raise OSError(f"Lean did not finish the statement. {feedback.fault}")
        if why := _fault_in_source(source, feedback):
            raise _NotVerifiedError(LeanOutcome.BAD_STATEMENT, why, feedback)
        exported = await self._exported(compiled, "statement")
        try:
            asked, text = _Asked.model_validate_json(exported.finished.output), exported.files["Main.text"]
        except (ValidationError, KeyError):
            raise OSError(f"it could not read the compiled statement. {exported.fault}") from None
        if why := _fault_in_targets(source, asked):
            raise _NotVerifiedError(LeanOutcome.BAD_STATEMENT, why, feedback)
        if len(self._statements) >= _MOST_STATEMENTS:
            del self._statements[next(iter(self._statements))]
        return self._statements.setdefault(source, _Statement(text, tuple(sorted(asked.targets))))

    async def _verdict(self, statement: _Statement, proof: str) -> LeanVerdict:
        compiled = await self._compiled(proof)
        feedback = feedback_from(compiled)

        def rejected(reason: str) -> _NotVerifiedError:
            return _NotVerifiedError(LeanOutcome.REJECTED, reason, feedback)

        if not feedback.compiles:
            raise rejected(f"The proof does not compile: {_first_error(feedback)}")
        exported = await self._exported(compiled)
        if exported.fault or "Main.text" not in exported.files:
            raise rejected(f"The compiled proof cannot be read: {exported.fault or 'it is not there'}")
        files = {
            "Statement.text": statement.text,
            "Proof.text": exported.files["Main.text"],
            "Run.lean": _JUDGE,
        }
        judged = await self._lean.run(_RUN, files, modules=await self._prepared())
        if judged.fault:
            raise rejected(f"The proof cannot be checked: {judged.fault}")
        try:
            findings = _Findings.model_validate_json(judged.finished.output)
        except ValidationError:
            raise OSError("its last process gave no findings") from None
        axioms = tuple(sorted(findings.axioms))
        verified = (
            not findings.faults
            and tuple(sorted(findings.passed)) == statement.targets
            and set(axioms) <= set(STANDARD_AXIOMS)
        )
        return LeanVerdict(
            outcome=LeanOutcome.VERIFIED if verified else LeanOutcome.REJECTED,
            reason=_acceptance(statement, findings) if verified else _objections(findings),
            axioms=axioms,
            faults=dict(reversed(findings.faults)),
            answers=findings.answers,
            feedback=feedback,
        )


def lean_if_there(settings: LeanSettings, shared: Path) -> SandboxedLean | None:
    try:
        return SandboxedLean(settings, shared)
    except ConfigError:
        return None


def kernel_caution(version: str) -> str:
    """Empty unless that Lean's kernel is known to accept some false proofs."""
    if not version or tuple(map(int, re.findall(r"\d+", version)[:3])) >= SOUND_FROM:
        return ""
    mended = ".".join(map(str, SOUND_FROM))
    return f"The kernel of Lean {version} has known faults that a crafted proof can use; {mended} mends them."


def _as_file(source: str) -> bytes:
    """Lean refuses a byte-order mark."""
    return source.removeprefix("\ufeff").encode(errors="replace")


def _first_error(feedback: LeanFeedback) -> str:
    return feedback.fault or str(feedback.errors[0])[:1000]


def _fault_in_source(source: str, feedback: LeanFeedback) -> str:
    """Some goals leave nothing in the compiled file, and would be passed over."""
    if not feedback.compiles:
        error = _first_error(feedback)
        lacks_module = "unknown module prefix" in error or "object file" in error
        advice = "\nSet lean.project to a built Lake project that has this library." * lacks_module
        return f"The statement does not compile: {error}{advice}"
    lines = source.removeprefix("\ufeff").split("\n")
    for it in feedback.messages:
        there = "".join(lines[it.line - 1 : it.line])[it.column :]
        if it.severity == "warning" and "sorry" in it.text and re.match(r"example(?![\w.'])", there):
            return f"Line {it.line} of the statement is an `example`, which has no name. Make it a `theorem`."
        if there.startswith("#exit"):
            return f"The statement stops at `#exit` on line {it.line}. Remove that."
    return ""


def _fault_in_targets(source: str, asked: _Asked) -> str:
    if asked.prelude:
        return "The statement begins with `prelude`. Remove that."
    if asked.unchecked:
        return f"The kernel cannot vouch for {_names(asked.unchecked)}. Remove `unsafe` or `partial`."
    if asked.sorry_in_types and not INLINE_ANSWER.search(code_of(source)):
        return (
            f"The statement has `sorry` in the type of {_names(asked.sorry_in_types)}. "
            "Write that part out, or make it a definition whose value is `sorry`."
        )
    if not asked.targets:
        return "The statement asks for nothing. It needs a named theorem that ends in `sorry`."
    return ""


def _names(names: tuple[str, ...]) -> str:
    return listed(f"`{name}`" for name in names)


def _acceptance(statement: _Statement, findings: _Findings) -> str:
    caveat = " Read the answers: the kernel cannot tell whether they are the kind that was asked for."
    return f"Lean's kernel accepts {_names(statement.targets)} as stated.{caveat * bool(findings.answers)}"


def _objections(findings: _Findings) -> str:
    faults = list(dict.fromkeys(fault[:1000] for _, fault in findings.faults))
    more = [f"There are {len(faults) - _MOST_FAULTS} more faults."] * (len(faults) > _MOST_FAULTS)
    return "\n".join([*faults[:_MOST_FAULTS], *more]) or "Not every theorem of the statement was checked."
