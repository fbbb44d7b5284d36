"""The example run in the checkout opens, and shows what its README says."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
from console import served

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "run"


def test_its_answers_are_the_bytes_that_were_accepted():
    entries = json.loads((EXAMPLE / "results.json").read_text())["problems"]
    assert {it["id"]: it["outcome"] for it in entries} == {"multiples": "proved", "commutators": "refuted"}
    for entry in entries:
        assert hashlib.sha256((EXAMPLE / entry["file"]).read_bytes()).hexdigest() == entry["sha256"]


@pytest.mark.slow
def test_the_console_shows_its_outcomes_and_the_refused_draft(tmp_path):
    with served(shutil.copytree(EXAMPLE, tmp_path / "example")) as console:
        assert "1 proved, 1 refuted" in console.get("/r/example/").text
        refused = "35cb8ff820104ce4243818d28482c455e4671f06d78cf320acc0f69d40100077"
        assert (
            "The quantifiers are interchanged" in console.get(f"/r/example/p/multiples/draft/{refused}").text
        )
