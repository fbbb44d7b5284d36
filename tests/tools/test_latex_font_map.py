"""The short font map saves time and changes nothing else."""

from dataclasses import replace

import pytest

from qedflow.core.config.settings import LatexSettings
from qedflow.tools.latex import compiler, sandbox
from qedflow.tools.latex.installation import find_tex

pytestmark = pytest.mark.slow
# Each has the maps that its passes read, in order.
PREAMBLES = {
    "usual": (r"\usepackage[T1]{fontenc}\usepackage{lmodern,amssymb}", ["short"]),
    "times": (r"\usepackage{mathptmx}", ["short", "whole"]),
    # The whole map already has a line for this font, so TeX ignores the manuscript's.
    "own line": (r"\pdfmapline{+ptmr8r CMR10 <cmr10.pfb}\usepackage{times}", ["short", "whole"]),
}


@pytest.mark.parametrize("preamble, expected", PREAMBLES.values(), ids=PREAMBLES)
async def test_the_pdf_is_the_one_that_the_whole_map_gives(preamble, expected, monkeypatch):
    tex = rf"\documentclass{{article}}{preamble}\begin{{document}}So $\sum a_n < 1$.\end{{document}}"
    installation, run, maps = find_tex(), sandbox.run, []

    async def noting_the_map(*arguments):
        done = await run(*arguments)
        maps.append("whole" if bytes(installation.font_map) in done.errors else "short")
        return done

    monkeypatch.setattr(sandbox, "run", noting_the_map)
    typeset = await compiler.PdfLatex(LatexSettings()).render(tex)
    assert typeset.shippable and maps == expected

    monkeypatch.setattr(compiler, "find_tex", lambda: replace(installation, font_map=None))
    assert (await compiler.PdfLatex(LatexSettings()).render(tex)).pdf == typeset.pdf
    assert maps[-1] == "whole"
