"""How close a problem is, what it is stuck on, and what it needs from a person."""

import shlex
from typing import TYPE_CHECKING

from qedflow.core.config.settings import Settings
from qedflow.core.frozen import Frozen
from qedflow.core.gate.checks import Verdict
from qedflow.core.journal.problem_state import ProblemState
from qedflow.core.search.drafts import Purpose
from qedflow.core.steering.instructions import Verb
from qedflow.core.steering.questions import Question
from qedflow.reports.data.obstacles import Obstacle, stuck_on
from qedflow.reports.data.results import current_result
from qedflow.reports.data.view import ProblemView, RunView

if TYPE_CHECKING:
    from qedflow.reports.data.summary import AnyProblem, AnyRun


class OpenQuestion(Frozen):
    key: str
    text: str
    reading: str
    """What the workers take the statement to mean meanwhile."""
    command: str | None
    """For a shell, with ANSWER to be replaced. None in a contest, which forbids answers."""


class WaitingInstruction(Frozen):
    """Stored, and not yet in the problem's journal."""

    number: int
    verb: Verb


class Closeness(Frozen):
    """What its journal alone tells."""

    best_verdict: Verdict | None
    """The worst verdict on the best draft. None if nothing has been reviewed."""
    drafts: int
    reviews: int
    gate_tries: int
    """At the whole problem. A partial result's do not count."""
    obstacle: Obstacle | None
    stuck_on: str
    """Empty once it is accepted. It may quote a model or a person."""
    says_no: bool
    """The problem asks a yes-or-no question, and what is proved is that the answer is no."""
    human_input: bool


class Triage(Closeness):
    questions: tuple[OpenQuestion, ...]
    waiting_instructions: tuple[WaitingInstruction, ...]


def triage(view: RunView, problem: ProblemView) -> Triage:
    """From what the view has read. It touches no file, clock or model."""
    return with_instructions(view, problem, closeness(problem, view.settings))


def closeness(problem: ProblemView, settings: Settings) -> Closeness:
    state, stuck = problem.state, stuck_on(problem, settings.digest)
    return Closeness(
        best_verdict=_best_verdict(state),
        drafts=len(state.drafts),
        reviews=problem.reviews,
        gate_tries=sum(not it.refusal and it.purpose is not Purpose.PARTIAL for it in state.admissions),
        obstacle=stuck.obstacle if stuck else None,
        stuck_on=stuck.sentence if stuck else "",
        says_no=current_result(state, settings.run).says_no,
        human_input=state.human_input,
    )


def with_instructions(view: "AnyRun", problem: "AnyProblem", close: Closeness) -> Triage:
    taken = set(problem.taken)
    taken |= set() if problem.live else view.manifest.applied.keys()  # A pool journals these only later.
    return Triage(
        **dict(close),
        questions=open_questions(view, problem),
        waiting_instructions=tuple(
            WaitingInstruction(number=told.number, verb=told.verb)
            for told in view.instructions
            if told.concerns(problem.id) and told.number not in taken
        ),
    )


def open_questions(view: "AnyRun", problem: "AnyProblem") -> tuple[OpenQuestion, ...]:
    """Without those whose answer is on its way."""
    taken = problem.taken
    waiting = (it for it in view.instructions if it.problem == problem.id and it.number not in taken)
    answered = {told.about for told in waiting if told.verb is Verb.ANSWER}
    unanswered = (it for it in problem.unanswered if it.key not in answered)
    return tuple(_open(view, problem, question) for question in unanswered)


def _best_verdict(state: ProblemState) -> Verdict | None:
    best = state.best_draft
    if best is None:
        return None
    if best in (state.accepted, state.conditional):  # Any objection to it was dismissed.
        passes = {check.verdict for check in state.checks.get(best.sha256, ())}
        return Verdict.MINOR_GAPS if Verdict.MINOR_GAPS in passes else Verdict.NO_ERRORS
    verdict = state.worst_verdicts.get(best.sha256)
    if verdict is None:
        flawed = any(state.ledger.flaws_in(draft.sha256) for draft in state.solutions)
        return Verdict.HAS_ERRORS if flawed else None
    return Verdict.HAS_ERRORS if verdict.score and state.ledger.flaws_in(best.sha256) else verdict


def _open(view: "AnyRun", problem: "AnyProblem", question: Question) -> OpenQuestion:
    place = view.manifest.address or str(view.folder.root)  # A stopped copy of a run in S3 takes none.
    words = ("steer", "answer", place, "--problem", problem.id, "--question", question.key)
    command = None if view.settings.run.contest else f'qedflow {shlex.join(words)} "ANSWER"'
    return OpenQuestion(key=question.key, text=question.text, reading=question.reading, command=command)
