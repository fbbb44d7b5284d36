"""A sketch is a proof whose helper lemmas have ``sorry``. Once each is proved, it is put together again."""

import re
from collections.abc import Callable, Sequence

from qedflow.core.errors import UnparseableError
from qedflow.core.lean.commands import Command, commands_of, joined
from qedflow.core.lean.results import LeanFeedback
from qedflow.core.search.plans import Lemma, LemmaOutcome, Plan, with_premises

_USES = re.compile(r"--\s*uses:(.*)")
_LONGEST_KEPT = 4000


def _added(statement: str, source: str) -> list[Command]:
    """The theorems that the statement does not have."""
    given = {it.name for it in commands_of(statement)}
    return [it for it in commands_of(source) if it.is_theorem and it.name not in given]


def plan_of(statement: str, sketch: str, most: int, deepest: int) -> Plan:
    """Raises ``UnparseableError``, in words for the sketch's author."""
    commands, added = commands_of(sketch), _added(statement, sketch)
    lemmas, depths = [], dict[str, int]()
    for index, command in enumerate(commands):
        if not command.has_sorry:
            continue
        if command not in added or (stated := command.with_body("sorry")) is None:
            raise UnparseableError(
                f"{command.name or command.kind} has `sorry`, which only a new lemma's whole proof may be"
            )
        named = _USES.search(command.text, len(command.code.rstrip()))
        uses = tuple(re.findall(r"[^\s,]+", named[1])) if named else ()
        uses = tuple(name for name in uses if name != "none")
        if unknown := [name for name in uses if name not in depths]:
            raise UnparseableError(
                f"{command.name} uses {unknown[0]}, which is no earlier lemma with `sorry`"
            )
        depths[command.name] = 1 + max((depths[name] for name in uses), default=0)
        context = joined(it.text for it in commands[:index] if it not in added)
        lemmas.append(Lemma(name=command.name, statement=stated.strip(), uses=uses, context=context))
    if not 0 < len(lemmas) <= most or max(depths.values()) > deepest:
        raise UnparseableError(
            f"a sketch has 1 to {most} lemmas with `sorry`, in chains at most {deepest} long"
        )
    return Plan(lemmas=tuple(lemmas), outline=sketch)


def lemma_file(lemma: Lemma, *blocks: str) -> str:
    """With its statement as the one block, this is the file that its proof is judged against."""
    return joined(f"{part.strip()}\n\n" for part in (lemma.context, *blocks) if part.strip())


def block_of(lemma: Lemma, reply: str, known: Sequence[str]) -> str:
    """The reply, without what it repeats of the lemma's file, whose proved blocks are ``known``."""
    there = commands_of(lemma_file(lemma, *known))
    names, codes = {it.name for it in there if it.declares}, {tuple(it.code.split()) for it in there}
    return joined(
        it.text
        for it in commands_of(reply)
        if it.kind not in ("import", "section", "end")
        and tuple(it.code.split()) not in codes
        and not (it.declares and it.name in names)
    )


def assembled(plan: Plan, outcomes: Sequence[LemmaOutcome], text_of: Callable[[str], str]) -> str:
    """The sketch, with each lemma's proved block in its place, after the blocks that it rests on."""
    by_id, by_name = {it.lemma.id: it for it in outcomes}, {it.name: it for it in plan.lemmas}
    parts, placed = [], set[str]()
    for command in commands_of(plan.outline):
        if not command.is_open:
            parts.append(command.text)
            continue
        for outcome in with_premises((by_name[command.name],), by_id):
            if outcome.proof is not None and outcome.lemma.id not in placed:
                placed.add(outcome.lemma.id)
                parts.append(f"{text_of(outcome.proof)}\n")
    return joined(parts)


def proved_helpers(statement: str, source: str, feedback: LeanFeedback) -> tuple[str, ...]:
    """Each added theorem that has no error and no ``sorry``, and names nothing that has."""
    errors, added = {message.line for message in feedback.errors}, _added(statement, source)
    failed: list[Command] = []
    # A proof that stops short is reported at the next command.
    unparsed = {message.line for message in feedback.errors if message.text.startswith("unexpected")}
    for command in commands_of(source):
        broken = not errors.isdisjoint(command.lines) or command.lines.stop in unparsed
        if broken or command.has_sorry or any(map(command.mentions, failed)):
            failed.append(command)
    if feedback.fault or any(it.kind == "import" for it in failed):
        return ()
    return tuple(it.text.strip() for it in added if it not in failed and len(it.text) <= _LONGEST_KEPT)
