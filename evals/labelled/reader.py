"""Labelled data, in whichever layout it comes. ``docs/labelled-data.md`` describes them."""

from pathlib import Path

from qedflow.evals.labelled.proofs import LabelledData, LabelledProof
from qedflow.evals.labelled.rows import read_rows
from qedflow.evals.labelled.table import COLUMNS, read_table
from qedflow.prompts.pairs import load_pairs

PAIRS = "pairs"


def read_labelled(source: str) -> LabelledData:
    """``source`` is a path, or the word ``pairs`` for qedflow's own sound and flawed proofs."""
    if source == PAIRS:
        return _pairs()
    path = Path(source)
    return read_table(path.name, read_rows(path, COLUMNS))


def _pairs() -> LabelledData:
    proofs = (
        LabelledProof(
            problem=pair.name,
            system=system,
            statement=pair.problem,
            text=text,
            correct=system == "sound",
            source=f"{pair.name}.toml",
        )
        for pair in load_pairs()
        for system, text in (("sound", pair.sound), ("flawed", pair.flawed))
    )
    return LabelledData(name=PAIRS, credit="model-written and model-labelled", proofs=tuple(proofs))
