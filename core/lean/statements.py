"""What is known of a Lean problem before any work on it."""

from qedflow.core.journal.records import StepResult

STATEMENT_KEY = "statement"


class StatementCheck(StepResult):
    """The judge has read the statement, and can verify a proof of it."""

    row_kind = "step:lean-statement"

    version: str = ""

    def headline(self) -> str:
        return f"compiles with Lean {self.version}".strip()
