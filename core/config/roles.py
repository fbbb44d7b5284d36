"""The parts that a model can play."""

from typing import Literal

Role = Literal[
    "solve",
    "review",
    "referee",
    "adjudicate",
    "clauses",
    "scope",
    "claim",
    "sanity",
    "computation",
    "citations",
    "source",
    "recall",
    "match",
    "reprove",
    "repair_check",
    "plant",
    "exposition",
    "polish",
    "fidelity",
    "formalise",
    "back_translate",
    "faithful",
    "vacuity",
    "partial",
    "compare",
    "plan",
    "lemma",
    "lemma_review",
    "grade",
    "lean_answer",
]
WORKER_ROLES = ("solve", "polish", "partial", "plan", "lemma")
"""They write. Every other role checks, and is never given the user's context."""
_ROLE_FOLLOWS: dict[Role, Role] = {
    "polish": "solve",
    "partial": "solve",
    "plan": "solve",
    "lemma": "solve",
    "compare": "review",
    "lemma_review": "review",
    "formalise": "solve",
    "back_translate": "review",
    "faithful": "review",
    "vacuity": "review",
    "clauses": "scope",
    "claim": "sanity",
    "source": "citations",
    "recall": "citations",
    "match": "citations",
    "reprove": "sanity",
    "computation": "sanity",
    "adjudicate": "referee",
    "repair_check": "referee",
    "plant": "referee",
    "grade": "referee",
    "lean_answer": "scope",
}
"""A role with no settings of its own takes these."""


def leader_of(role: Role) -> Role:
    return _ROLE_FOLLOWS.get(role, role)
