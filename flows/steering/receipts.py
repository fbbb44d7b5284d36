"""Seeing a stored instruction through, and saying when it took effect or what it waits for."""

from qedflow.core.clock import block_until
from qedflow.core.steering.instructions import Instruction, Verb
from qedflow.flows.steering.places import Place
from qedflow.flows.steering.verbs import Given
from qedflow.reports.data.instructions import InstructionRow, instruction_row, took_effect_at
from qedflow.reports.data.view import RunView


class Receipt(InstructionRow):
    repeated: bool
    """It had been given before, and was not stored again."""
    running: bool
    waits_for: str | None
    notes: tuple[str, ...]
    resume: str | None
    """The command that starts a stopped run again."""


def receipt(place: Place, given: Given, wait: float | None = None) -> Receipt:
    """Apply it if the run has stopped, or else wait some seconds for the run to. Not in an event loop."""
    told, stopped = given.instruction, False

    def is_done() -> bool:
        nonlocal stopped
        # Asked each time, since the run may end without having seen it.
        stopped = place.apply_if_stopped(told)
        view = place.look(told.problem)
        stopped &= not any(problem.live for problem in view.problems.values())  # A Retry needs no run.
        return stopped or (took_effect_at(view, told) is not None and _is_withdrawn(view, told))

    block_until(is_done, every=place.patience / 40, timeout=place.patience if wait is None else wait)
    view = place.look(told.problem)
    row = instruction_row(view, told)
    needs_run = told.verb is not Verb.APPROVE or not row.took_effect_at
    return Receipt(
        **row.model_dump(),
        repeated=given.repeated,
        running=not stopped,
        waits_for=None if row.took_effect_at else _awaited(told, stopped),
        notes=tuple(_notes(view, told, stopped)),
        resume=_resume_command(place, view) if stopped and needs_run else None,
    )


def _is_withdrawn(view: RunView, told: Instruction) -> bool:
    """The export follows the journal by a moment."""
    entry = view.folder.read_results().entry(told.problem or "")
    return told.verb is not Verb.REJECT or entry is None or entry.sha256 != told.about


def _awaited(told: Instruction, stopped: bool) -> str:
    if stopped:
        return "the run to be resumed"
    if told.verb is Verb.REPLACE:
        return "the problem's process to end, after any calls in flight on the old statement"
    return "the run to read it" if told.problem is None else "the problem's process to read it"


def _notes(view: RunView, told: Instruction, stopped: bool) -> list[str]:
    notes, only = [], view.manifest.only
    if told.verb is Verb.REJECT and _is_withdrawn(view, told):
        notes.append("The proof is withdrawn.")
    if told.verb is Verb.PAUSE and not stopped:
        notes.append("Calls in flight finish first, and the deadline does not move.")
    if told.problem is not None and only and told.problem not in only:
        notes.append(f"--only left {told.problem!r} out, so it waits for a qedflow run that includes it.")
    solved = any(it.state.accepted for it in view.problems.values() if it.id == told.problem)
    if told.verb is Verb.HINT and solved:
        notes.append(
            "A proof is accepted, so no worker reads this unless you reject it. To ask for more, use "
            "qedflow steer add --from."
        )
    if told.follows is not None:
        notes.append(
            f"The referees will not see {told.follows!r}. If the new statement relies on its definitions, "
            "give it whole with qedflow steer replace."
        )
    paused = any(it.state.paused for it in view.problems.values() if told.concerns(it.id))
    if paused and told.verb not in (Verb.PAUSE, Verb.CONTINUE) and told.ends_at is None:
        notes.append("The problem is paused until qedflow steer continue.")
    return notes


def _resume_command(place: Place, view: RunView) -> str:
    moves = [it.ends_at for it in view.instructions if it.ends_at and it.number not in view.manifest.applied]
    passed = place.clock.now() >= (moves[-1] if moves else view.manifest.deadline.work_ends_at)
    return view.manifest.resume_command(place.address, extend=passed)
