"""Run folders and model configurations for the tests of ``nodes quantize``."""

from contextlib import closing
from pathlib import Path

from qedflow.core.chat import Message, Outcome
from qedflow.core.clock import Deadline
from qedflow.core.frozen import sha256
from qedflow.core.journal.database import Journal, message_text
from qedflow.core.journal.records import Attempt, AttemptStart, Opening
from qedflow.core.output.folder import OutputFolder
from qedflow.core.output.manifest import ListedProblem, Manifest
from qedflow.core.problems.problem import Problem

_SIZES = {
    "hidden_size": 256, "moe_intermediate_size": 128, "intermediate_size": 256, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 4, "num_experts_per_tok": 2, "vocab_size": 512,
}  # fmt: skip
_SHARING = {
    "n_routed_experts": 4, "n_shared_experts": 1, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1,
}  # fmt: skip
TINY = {
    kind: {"model_type": kind} | _SIZES | more
    for kind, more in {
        "qwen3_moe": {"num_experts": 4},
        "qwen2_moe": {"num_experts": 4, "shared_expert_intermediate_size": 128},
        "glm4_moe": _SHARING,
        "deepseek_v3": _SHARING | {"q_lora_rank": 128, "kv_lora_rank": 128},
    }.items()
}


def write_run(root, replies, outcome=Outcome.OK, simulated=False):
    """``replies`` has, for each statement, the texts that a model answered with."""
    folder = OutputFolder(Path(root))
    problems = [Problem(id=f"p{n}", stem=f"p{n}", latex=text) for n, text in enumerate(replies)]
    listed, deadline = [ListedProblem.of(problem) for problem in problems], Deadline.starting(1.8e9, 60)
    folder.write_manifest(
        Manifest(run_id="r", deadline=deadline, input=Path("in"), config=Path("c"), problems=listed)
    )
    for problem in problems:
        Journal.create(folder.journal(problem.stem), Opening(problem=problem, strategy="rlcr"))
        with closing(Journal.open(folder.journal(problem.stem))) as journal:
            for number, reply in enumerate(replies[problem.latex]):
                asked = message_text(Message(role="user", content=problem.latex))
                said = message_text(Message(role="assistant", content=reply))
                call = dict.fromkeys(("role", "model", "endpoint_name", "replica"), "solve")
                call |= {"task": f"t{number}", "number": 1}
                end = {"outcome": outcome, "reply": sha256(said), "simulated": simulated}
                start = AttemptStart(max_tokens=1, prompt=[sha256(asked)], **call)
                journal.append([start, Attempt(started_at=0, **call, **end)], [asked, said])
    return folder
