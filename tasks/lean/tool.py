"""The tool with which a worker compiles Lean within its turn."""

from qedflow.core.chat import ToolSpec
from qedflow.tasks.desk import Desk
from qedflow.tasks.lean.files import feedback_on

LEAN = ToolSpec(
    name="lean",
    description="Compile a whole Lean 4 file, with the problem's version and libraries, and get its errors, "
    "goals and other messages. Each run starts afresh, so include the imports and definitions.",
    parameters={"type": "object", "properties": {"code": {"type": "string"}}, "required": ["code"]},
)


async def compile_for_worker(desk: Desk, source: str) -> str:
    return (await feedback_on(desk, source)).in_words(desk.settings.tools.output_characters)
