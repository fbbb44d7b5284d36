"""One round of an outside agent: what it is given, and what it leaves."""

from pydantic import SecretStr

from qedflow.core.frozen import Frozen

TOKEN_VARIABLE = "QEDFLOW_BRIDGE_TOKEN"
MANUSCRIPT = "manuscript.tex"
STATUS = "status.txt"


class Assignment(Frozen):
    workspace: str
    """Its name, which stays the same from round to round."""
    round: str
    """A round that was begun before keeps the files as the agent left them."""
    task: str
    files: dict[str, str | None]
    """What the working folder holds at the round's start. None removes a file."""
    manuscript: str = MANUSCRIPT
    """The file that it is to leave."""
    context: dict[str, bytes] = {}
    """The files of the folder ``context`` in it."""
    url: str
    token: SecretStr
    context_tokens: int
    seconds: float
    forget: bool = False
    """It starts with a new home folder, and so without its conversation."""


class Delivery(Frozen):
    exit_code: int | None
    """None if it was stopped at a limit."""
    limit: str = ""
    """Such as "was stopped at the memory limit of 64 MB". Empty for the time limit."""
    manuscript: str = ""
    fault: str = ""
    """Why there is no manuscript."""
    status: str = ""
    output: str = ""
    """The end of what it printed."""
