"""One function for each verb of ``qedflow steer``. It refuses what cannot be done, and stores the rest.

Each returns the stored instruction. One that was given before is found again, and not stored twice.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from qedflow.core.config.sections import Ceilings
from qedflow.core.durations import format_duration
from qedflow.core.errors import InputError, JournalError
from qedflow.core.journal.problem_state import ProblemState
from qedflow.core.journal.records import Phase
from qedflow.core.lean.formalising import Formalisation
from qedflow.core.problems.problem import Problem
from qedflow.core.steering.inbox import FolderInbox
from qedflow.core.steering.instructions import Instruction, Verb
from qedflow.core.steering.statements import added_problems, replacements, statement_digest
from qedflow.core.wording import listed
from qedflow.flows.run.opening import with_settled_stems
from qedflow.flows.steering.applying import previewed_state
from qedflow.flows.steering.places import Place
from qedflow.reports.data.budgets import limits_in_force
from qedflow.reports.data.tokens import timestamp

LONGEST_TEXT = 20_000
"""Characters. The text goes into every later prompt of the problem's workers."""
_REPEAT_SECONDS = 15 * 60
_SHORTEST_HASH = 12


class Given(NamedTuple):
    instruction: Instruction
    repeated: bool = False


class _Run:
    """What a verb needs to know of the run, with the instructions that it has not yet carried out."""

    def __init__(self, place: Place, verb: Verb) -> None:
        self._place, self._verb = place, verb
        self.view = place.look()
        self.instructions = FolderInbox(self.view.folder).read()
        self.added = added_problems(self.instructions)
        self.ids = list(dict.fromkeys((*(it.id for it in self.view.manifest.problems), *self.added)))
        if verb.is_help and self.view.settings.run.contest:
            raise InputError(
                f"{place.address} runs under --contest, whose rules forbid human help, so {verb} is refused."
            )

    def choose(self, problem_id: str | None) -> str:
        if problem_id is None and len(self.ids) == 1:
            return self.ids[0]
        if problem_id is None or problem_id not in self.ids:
            lack = (
                "has several problems, so give --problem"
                if problem_id is None
                else f"has no problem {problem_id!r}"
            )
            raise InputError(
                f"{self._place.address} {lack}. Its ids are {', '.join(map(repr, self.ids[:20]))}."
            )
        return problem_id

    def state(self, problem_id: str) -> ProblemState:
        view = self._place.look(problem_id)
        for problem in (it for it in view.problems.values() if it.id == problem_id):
            if problem.damage is not None:
                raise JournalError(f"{problem.damage} Start it again with --restart.")
            return previewed_state(problem, self.instructions, self._place.clock)
        return ProblemState()

    def earlier(self, problem_id: str | None) -> list[Instruction]:
        """Of this verb, since the problem's statement was last replaced."""
        since = max((told.number for told in replacements(self.instructions, problem_id or "")), default=0)
        alike = (told for told in self.instructions if (told.verb, told.problem) == (self._verb, problem_id))
        return [told for told in alike if told.number > since]

    def store(self, **fields: Any) -> Given:
        return Given(
            self._place.store(Instruction(verb=self._verb, given_at=self._place.clock.now(), **fields))
        )


def hint(place: Place, problem_id: str | None, text: str) -> Given:
    run = _Run(place, Verb.HINT)
    problem_id, text = run.choose(problem_id), _checked(text, "hint")
    if same := [told for told in run.earlier(problem_id) if told.text == text]:
        return Given(same[-1], repeated=True)
    run.state(problem_id)  # A damaged journal could never take it.
    return run.store(problem=problem_id, text=text)


def reject(place: Place, problem_id: str | None, reason: str, draft: str | None = None) -> Given:
    """``draft`` is the person's own manuscript, which is checked like any other."""
    run = _Run(place, Verb.REJECT)
    problem_id, reason = run.choose(problem_id), _checked(reason, "reason")
    if draft is not None and not draft.strip():
        raise InputError("The draft is empty. Give a whole manuscript, or leave it out.")
    state = run.state(problem_id)
    standing = state.accepted or state.partial
    same = [told for told in run.earlier(problem_id) if (told.text, told.draft) == (reason, draft or "")]
    # A partial result that was there already has only come to the fore, and is not what was meant.
    if same and (standing is None or state.rulings[standing.sha256].at < same[-1].given_at):
        return Given(same[-1], repeated=True)
    if standing is None:
        raise InputError(
            f"{problem_id!r} has no accepted proof or partial result to reject. To tell its workers of a "
            "flaw, use qedflow steer hint."
        )
    return run.store(problem=problem_id, text=reason, about=standing.sha256, draft=draft or "")


def answer(place: Place, problem_id: str | None, text: str, question: str | None = None) -> Given:
    """``question`` is its key, and may be left out if only one is open."""
    run = _Run(place, Verb.ANSWER)
    problem_id, text = run.choose(problem_id), _checked(text, "answer")
    latest = {told.about: told for told in run.earlier(problem_id)}.values()
    if same := [told for told in latest if told.text == text and question in (None, told.about)]:
        return Given(same[-1], repeated=True)
    asked = run.state(problem_id).questions
    if not asked:
        raise InputError(f"No worker on {problem_id!r} has asked a question. Use qedflow steer hint.")
    unanswered = [it for it in asked if not it.answer] or asked
    meant = unanswered if question is None else [it for it in asked if it.key == question]
    if len(meant) != 1:
        lack = "has several questions" if question is None else f"has no question {question!r}"
        choices = "".join(f"\n  {it.key}: {it.text}" for it in (unanswered if question is None else asked))
        raise InputError(f"{problem_id!r} {lack}. Name one with --question:{choices}")
    return run.store(problem=problem_id, text=text, about=meant[0].key)


def add(place: Place, problems: Sequence[Problem], follows: str | None = None) -> Given:
    """``follows`` is the id of the problem whose work they inherit."""
    run = _Run(place, Verb.ADD)
    if not problems:
        raise InputError("There is no problem to add.")
    wanted = {(_checked(problem.id, "id"), _statement(problem)) for problem in problems}
    for told in run.earlier(None):
        if told.follows == follows and wanted <= {(it.id, statement_digest(it)) for it in told.statements}:
            return Given(told, repeated=True)
    if follows is not None:
        run.state(run.choose(follows))
    if taken := [repr(problem.id) for problem in problems if problem.id in run.ids]:
        raise InputError(
            f"The run already has {listed(taken[:20])}. Give the new problem another id (--problem names a "
            "single one), or correct the old one with qedflow steer replace."
        )
    folder = run.view.folder
    for problem in with_settled_stems(problems, run.view.manifest):
        for path in folder.files_of(problem.stem, problem.language):
            if folder.files.is_foreign(path):
                raise InputError(
                    f"{path} exists and is not from this run, which would replace it. Move the file, or "
                    "give the problem another id."
                )
    return run.store(statements=tuple(problems), follows=follows)


def follow_up_id(place: Place, follows: str, latex: str) -> str:
    """A free id such as ``lemma-2``, or the one that this follow-up was given before."""
    run = _Run(place, Verb.ADD)
    for told in run.earlier(None):
        if same := [it for it in told.statements if told.follows == follows and it.latex == latex]:
            return same[0].id
    return next(name for n in range(2, len(run.ids) + 3) if (name := f"{follows}-{n}") not in run.ids)


def replace(place: Place, problem_id: str | None, statements: Sequence[Problem]) -> Given:
    """Of several ``statements``, as in a corrected input file, the one with the problem's id is taken."""
    run = _Run(place, Verb.REPLACE)
    problem_id = run.choose(problem_id)
    meant = statements if len(statements) == 1 else [it for it in statements if it.id == problem_id]
    if not meant:
        raise InputError(f"None of these {len(statements)} statements has the id {problem_id!r}.")
    opening, changes = run.state(problem_id).opening, replacements(run.instructions, problem_id)
    old = changes[-1].statements[0] if changes else opening.problem if opening else run.added[problem_id]
    if meant[0].language is not old.language:
        raise InputError(
            f"{problem_id!r} is answered in a {old.language.suffix} file, and this statement would need a "
            f"{meant[0].language.suffix} file. Give it as a new problem, with qedflow steer add."
        )
    if _statement(meant[0]) == statement_digest(old):
        if changes:
            return Given(changes[-1], repeated=True)
        raise InputError(f"That is the text that {problem_id!r} has now, so nothing would change.")
    # Text alone brings no figures, so the old ones stay, but for any that it has stopped including.
    latex = meant[0].latex
    kept = [it for it in old.figures if Path(it.name).stem in latex or Path(it.name).stem not in old.latex]
    new = old.model_copy(update={"latex": latex, "figures": meant[0].figures or tuple(kept)})
    return run.store(problem=problem_id, statements=(new,), about=statement_digest(old))


def formalise(place: Place, problem_id: str | None, note: str = "") -> Given:
    """``note`` tells the statement's author what an earlier statement got wrong."""
    run = _Run(place, Verb.FORMALISE)
    problem_id, note = run.choose(problem_id), note.strip() and _checked(note, "note")
    if note and run.view.settings.run.contest:
        raise InputError(
            f"{place.address} runs under --contest, whose rules forbid help. Leave the note out."
        )
    state = run.state(problem_id)
    if (accepted := state.accepted) is None:
        raise InputError(f"{problem_id!r} has no accepted proof to formalise. Ask again when it has one.")
    if accepted.in_lean:
        raise InputError(f"{problem_id!r} is a Lean problem, and Lean has verified its answer already.")
    waiting = state.formalising.requests.get(accepted.sha256)
    is_over = state.phase in (Phase.FINISHED, Phase.FAILED)
    if waiting is not None and note in ("", waiting.text) and not is_over:
        return Given(waiting, repeated=True)
    if waiting is None and not note and state.formalising.status(accepted.sha256):
        raise InputError(
            f"Lean has verified the theorem of {problem_id!r} already. To have it stated again, say in a "
            "note what is wrong with the statement."
        )
    return run.store(
        problem=problem_id, about=accepted.sha256, text=note or (waiting.text if waiting else "")
    )


def to_approve(place: Place, problem_id: str | None, statement: str = "") -> tuple[Problem, Formalisation]:
    """``statement`` is its hash, or the start of that. Without it, the theorem comes before a lemma."""
    run = _Run(place, Verb.APPROVE)
    state = run.state(problem_id := run.choose(problem_id))
    verified = state.formalising.verified(state.accepted.sha256) if state.accepted else []
    if not verified or state.opening is None:
        raise InputError(
            f"{problem_id!r} has no verified Lean statement to approve. qedflow lean formalise asks for one."
        )
    meant = [it for it in verified if it.statement_sha256.startswith(statement.strip().lower())]
    if not meant:
        raise InputError(
            f"{problem_id!r} has no verified statement with the hash {statement!r}. Another may have taken "
            "the place of the one you read, so read it again."
        )
    return state.opening.problem, meant[0]


def approve(place: Place, problem_id: str | None, statement: str) -> Given:
    """``statement`` is the hash of the bytes that the person read."""
    if len(statement.strip()) < _SHORTEST_HASH:
        raise InputError(f"Give at least {_SHORTEST_HASH} characters of the statement's hash.")
    problem, result = to_approve(place, problem_id, statement)
    run = _Run(place, Verb.APPROVE)
    if same := [told for told in run.earlier(problem.id) if told.about == result.approval]:
        return Given(same[-1], repeated=True)
    return run.store(problem=problem.id, about=result.approval)


def pause(place: Place, problem_id: str | None = None) -> Given:
    """None is every problem, and those that are added later."""
    return _switch(_Run(place, Verb.PAUSE), Verb.PAUSE, problem_id)


def continue_(place: Place, problem_id: str | None = None) -> Given:
    return _switch(_Run(place, Verb.CONTINUE), Verb.CONTINUE, problem_id)


def _switch(run: _Run, verb: Verb, problem_id: str | None) -> Given:
    switches = [told for told in run.instructions if told.verb in (Verb.PAUSE, Verb.CONTINUE)]
    # None stands for a problem that is added later.
    names = [*run.ids, None] if problem_id is None else [run.choose(problem_id)]
    last = [next((told for told in reversed(switches) if told.problem in (None, it)), None) for it in names]
    if any((told.verb if told else Verb.CONTINUE) is not verb for told in last):
        return run.store(problem=problem_id)
    if given := [told for told in last if told is not None]:
        return Given(max(given, key=lambda told: told.number), repeated=True)
    raise InputError(
        f"{'Nothing is' if problem_id is None else f'{problem_id!r} is not'} paused. To start a run that "
        "has stopped, resume it."
    )


def set_deadline(place: Place, ends_at: float) -> Given:
    run = _Run(place, Verb.SET)
    waiting = _waiting_deadline(run)
    if (waiting.ends_at if waiting else run.view.manifest.deadline.ends_at) == ends_at:
        if same := [told for told in run.earlier(None) if told.ends_at == ends_at]:
            return Given(same[-1], repeated=True)
        raise InputError(f"The deadline is {timestamp(ends_at)} already, so nothing would change.")
    return _store_deadline(run, place, ends_at, "")


def extend_deadline(place: Place, seconds: float) -> Given:
    """From now, if the deadline has passed. The same amount soon afterwards is a repeat."""
    run, about = _Run(place, Verb.SET), f"extended by {format_duration(seconds)}"
    waiting, deadline, now = _waiting_deadline(run), run.view.manifest.deadline, place.clock.now()
    if waiting is not None and waiting.about == about:
        return Given(waiting, repeated=True)
    for told in run.earlier(None) if waiting is None and now < deadline.work_ends_at else ():
        if (told.about, told.ends_at) == (about, deadline.ends_at) and now - told.given_at < _REPEAT_SECONDS:
            return Given(told, repeated=True)
    ends_at = (waiting.ends_at if waiting else None) or deadline.ends_at
    return _store_deadline(run, place, max(ends_at, now) + seconds, about)


def _waiting_deadline(run: _Run) -> Instruction | None:
    moves = [told for told in run.earlier(None) if told.ends_at is not None]
    return moves[-1] if moves and moves[-1].number not in run.view.manifest.applied else None


def _store_deadline(run: _Run, place: Place, ends_at: float, about: str) -> Given:
    if ends_at <= place.clock.now():
        raise InputError(f"The deadline {timestamp(ends_at)} has passed. Give a later one.")
    if ends_at - (reserve := run.view.manifest.deadline.reserve) <= place.clock.now():
        raise InputError(
            f"The last {format_duration(reserve)} are kept for the exports, so that leaves no time to work. "
            "Give a later deadline, or stop the run with Ctrl-C."
        )
    latest = run.view.manifest.latest_end
    if latest is not None and ends_at > latest and place.is_live():
        raise InputError(
            f"The run's EC2 instance shuts itself down, so the deadline cannot go past {timestamp(latest)}. "
            "For more time, let it end, set the deadline then, and use qedflow aws launch --resume."
        )
    return run.store(ends_at=ends_at, about=about)


def set_problem(
    place: Place, problem_id: str | None, budget: Ceilings | None = None, priority: int | None = None
) -> Given:
    """Ceilings that ``budget`` leaves out stay as they are."""
    run = _Run(place, Verb.SET)
    problem_id, settings = run.choose(problem_id), run.view.settings
    unpriced = [name for name in settings.endpoints_in_use if settings.endpoints[name].prices is None]
    if unpriced and budget is not None and budget.usd is not None:
        raise InputError(
            f"The endpoint {unpriced[0]!r} has no prices, so a budget in dollars would never be reached. "
            "Give it in tokens."
        )
    earlier = [told for told in run.instructions if told.verb is Verb.SET and told.problem == problem_id]
    now: dict[str, object] = {"priority": 0}
    for problem in (it for it in place.look(problem_id).problems.values() if it.id == problem_id):
        own = (it for it in limits_in_force(run.view, problem) if it.scope == "problem")
        now |= {limit.measure: limit.amount for limit in own}
    for told in earlier:
        now |= _values(told.budget, told.priority)
    if _values(budget, priority).items() <= now.items():
        if same := [told for told in earlier if (told.budget, told.priority) == (budget, priority)]:
            return Given(same[-1], repeated=True)
        raise InputError(f"{problem_id!r} has those values already, so nothing would change.")
    return run.store(problem=problem_id, budget=budget, priority=priority)


def _values(budget: Ceilings | None, priority: int | None) -> dict[str, object]:
    ceilings = budget.model_dump(exclude_none=True) if budget else {}
    return ceilings | ({} if priority is None else {"priority": priority})


def _statement(problem: Problem) -> str:
    _checked(problem.latex, "statement", most=None)
    return statement_digest(problem)


def _checked(text: str, name: str, most: int | None = LONGEST_TEXT) -> str:
    if not (text := text.strip()):
        raise InputError(f"The {name} is empty.")
    if any("\ud800" <= character <= "\udfff" or character == "\0" for character in text):
        raise InputError(f"The {name} has bytes that are not text. Give it in UTF-8.")
    if most is not None and len(text) > most:
        raise InputError(f"The {name} has {len(text):,} characters, and the most is {most:,}. Shorten it.")
    return text
