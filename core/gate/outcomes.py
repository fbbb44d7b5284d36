"""What an accepted manuscript establishes about its problem."""

from enum import StrEnum


class Stance(StrEnum):
    """A manuscript's answer, as the scope check read it."""

    AFFIRMS = "affirms"
    REFUTES = "refutes"
    """The problem puts a statement forward, and it is false."""
    YES = "yes"
    NO = "no"
    """The problem only asks a question, so there is nothing to refute."""
    NEITHER = "neither"
    """The problem asks for a value or a description."""


class ProblemOutcome(StrEnum):
    PROVED = "proved"
    REFUTED = "refuted"
    CONDITIONAL = "conditional"
    """The whole problem is settled, if something that nobody could check is true."""
    PARTIAL = "partial"
    NONE = "none"


class LeanStatus(StrEnum):
    """What Lean's kernel has to say of an answer."""

    VERIFIED = "verified"
    """Against a statement that the user gave or approved."""
    VERIFIED_UNAPPROVED = "verified_unapproved"
    """Against a model's statement, which no person has approved."""
