"""Proving a Lean statement beside an informal problem, with the steps that prove a Lean problem's lemmas."""

from dataclasses import replace

from qedflow.core.gate.checks import Check
from qedflow.core.journal.records import StepResult
from qedflow.core.lean.commands import commands_of, joined
from qedflow.core.lean.sketches import lemma_file
from qedflow.core.problems.problem import Language
from qedflow.core.search.plans import Lemma, LemmaProof
from qedflow.tasks.desk import Desk
from qedflow.tasks.write.lemmas import prove, review_lemma


async def prove_statement(
    desk: Desk, lineage: str, statement: str, guide: str, attempts: int, after: StepResult
) -> str | None:
    """A whole file that the judge has verified, or None. ``guide`` tells the prover what the theorem is."""
    *before, theorem = commands_of(statement)
    context = joined(command.text for command in before)
    lemma = Lemma(name=theorem.name, statement=theorem.text.strip(), context=context, guide=guide)
    assert lemma_file(lemma, lemma.statement) == statement, "the judge must see the bytes that are approved"
    problem = desk.problem.model_copy(update={"latex": statement, "language": Language.LEAN, "figures": ()})
    desk, proof, check = replace(desk, problem=problem), LemmaProof(), Check(sha256="", role="")
    for number in range(1, attempts + 1):
        key = f"{lineage}/try{number}"
        proof = await prove(desk, f"{key}/write", lemma, (), proof, check, after)
        if proof.text is not None:
            check = await review_lemma(desk, f"{key}/judge", lemma, (), proof)
            if check.passed:
                return lemma_file(lemma, desk.journal.text(proof.text))
    return None
