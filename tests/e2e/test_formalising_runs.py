"""Formalising in a whole run, with real processes."""

from lean import needs_lean
from recorded import answer
from running import PLAIN, assert_complete, qedflow, results, token_log, write_problems
from simulation import Simulator


@needs_lean
def test_a_run_formalises_unasked_on_rented_nodes_and_again_on_request(tmp_path):
    out = tmp_path / "out"
    settings = {"ENDPOINTS__DEFAULT__RENTED": "true", "LEAN__FORMALISE": "true"}
    with Simulator(fates={"*": {"solved_in": 1}}) as simulator:
        env = simulator.env | PLAIN | {f"QEDFLOW_{name}": value for name, value in settings.items()}
        code, said = qedflow(tmp_path, "run", write_problems(tmp_path, "a"), "--out", out, env=env)
        assert code == 0, said
        assert results(out)["a"]["formalisations"]
        answer("lean", "formalise", out)
        code, said = qedflow(tmp_path, "resume", out, env=env)
        assert code == 0, said
    assert [row["problem"] for row in token_log(out) if row["role"] == "formalise"] == ["a", "a"]
    for entry in results(out).values():
        assert (entry["answer"], entry["state"], entry["lean"]) == ("accepted", "finished", None)
        assert [it["outcome"] for it in entry["formalisations"]] == ["unstated"]
    assert_complete(out)
