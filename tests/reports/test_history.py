"""The family tree, the changes between drafts, the lemma graph and the tries at the gate."""

import html
import random
import re

import pytest
from console import NARROW, served
from written_run import MARKUP, START, Run

from qedflow.core.frozen import sha256
from qedflow.core.gate.checks import Check, Ruling
from qedflow.core.gate.citations import Citation
from qedflow.core.gate.findings import Finding
from qedflow.core.gate.ledger import Adjudication, RepairCheck, Vote
from qedflow.core.gate.planting import Measurement, PlantedFlaw, Planting
from qedflow.core.gate.terms import GateTerms, PanelQuota
from qedflow.core.search.drafts import Draft
from qedflow.core.search.plans import Lemma, LemmaOutcome, Plan
from qedflow.core.steering.instructions import Instruction
from qedflow.reports.page.changes import changes
from qedflow.reports.page.lemmas import ShownLemma, drawing

HISTORY, CHANGES = "/r/out/p/p/history", "/r/out/p/p/changes"


def words(page):
    page = re.sub(r"</?(p|div|li|h4)\b", r" \g<0>", page)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", page)).split())


def draft(key, tex, parent=None, at=0, **more):
    made = {"compiles": True, "pages": 1, "author": "kimi", "parent": parent and sha256(parent)} | more
    return Draft(key=key, sha256=sha256(tex), at=START + at, **made)


def history_of(run):
    with served(run.folder.root) as console:
        return console.get(HISTORY).raise_for_status().text


def sides(found):
    pieces = [piece for passage in found.passages for piece in passage.pieces]
    return [
        [word for kind, text in pieces if kind != other for word in text.split()]
        for other in ("added", "removed")
    ]


def test_one_changed_word_is_marked_in_a_long_line_and_the_rest_is_folded():
    before, after = (" ".join(f"{side}{n}" for n in range(300)) for side in "ab")
    found = changes(f"Title\n{before} $x=y$ {after}", f"Title\n{before} $x\\not=y$ {after}")
    start, changed, end = found.passages
    assert [(kind, text.strip()) for kind, text in changed.pieces[1:3]] == [
        ("removed", "$x=y$"),
        ("added", "$x\\not=y$"),
    ]
    assert (start.unchanged_words, changed.line, end.unchanged_words) == (289, 2, 288)


def test_rewrapping_is_no_change_unless_it_moves_text_into_a_comment():
    assert changes("a b\nc 5\\% d", "a\nb  c 5\\%\nd\n").places == 0
    assert changes("a % note\nnot b", "a % note not\nb").places == 1


def test_the_changes_hold_every_word_of_both_texts():
    chance = random.Random(1)
    for _ in range(200):
        old = chance.choices(["a", "b\n", "\\", "$c$", "d", "e\\ "], k=chance.randrange(200))
        new = list(old)
        for _ in range(chance.randrange(6)):
            at = chance.randrange(len(new) + 1)
            new[at : at + chance.randrange(5)] = chance.choices("abz", k=chance.randrange(5))
        texts = " ".join(old), " ".join(new)
        assert sides(changes(*texts)) == [text.split() for text in texts]


def test_a_long_text_is_matched_by_lines_first_and_past_the_bound_says_that_it_is_coarse():
    old = "\n".join(" ".join(f"w{line}.{n}" for n in range(100)) for line in range(160))
    found = changes(old, old.replace("w1.7 ", "x ").replace("w150.7 ", ""))
    assert (found.removed, found.added, found.coarse) == (2, 1, False)
    found = changes(old, old.replace("w", "v"))
    assert found.coarse
    assert sides(found) == [old.split(), old.replace("w", "v").split()]


def test_the_tree_says_who_made_each_draft_from_which_and_its_verdict(tmp_path):
    run = Run(tmp_path)
    run.add(
        draft("c1-fresh/compile", "broken", compiles=False),
        draft("c1-fresh/compile1", "first"),
        Check(key="c1-fresh/review1", sha256=sha256("first"), role="review", verdict="has_errors"),
        draft("c2-rewrite/compile", "anew", "first", author="glm"),
        draft("c3-patch/compile", "patched", "first"),
        Check(key="c3-patch/review1", sha256=sha256("patched"), role="review", verdict="no_errors"),
        draft("c4-patch/compile", "first", "patched"),  # The same bytes come back.
    )
    run.at_gate("c3-patch/polish1", "edited", purpose="edit", parent=sha256("patched"))
    page = history_of(run)
    for line in (
        "Draft 1 does not compile fresh start by kimi",
        "Draft 2 review found errors LaTeX repair of draft 1 by kimi",
        "Draft 3 not reviewed rewrite of draft 2 by glm",
        "Draft 4 passed review only revision of draft 2 by kimi",
        "Draft 5 accepted the result edit of draft 4",
    ):
        assert line in words(page)
        assert line in words(run.render())
    assert "Draft 6" not in page
    assert f'href="/r/out/p/p/draft/{sha256("anew")}"' in page
    assert f"changes?from={sha256('first')}&amp;to={sha256('anew')}" in page


@pytest.mark.slow
@pytest.mark.parametrize("parent_of", [lambda n: n - 1, lambda n: n // 2, lambda n: -1])
def test_500_drafts_are_all_there_with_few_in_view_and_the_report_keeps_the_result(tmp_path, parent_of):
    run = Run(tmp_path)
    run.add(*(draft(f"c{n}/compile", f"text {n}", f"text {parent_of(n)}", n) for n in range(500)))
    run.add(Ruling(key="c9/gate/ruling", sha256=sha256("text 9"), accepted=True, reason="Accepted."))
    page = history_of(run)
    assert len(set(re.findall(r'<li id="h-v\d+"', page))) == 500
    while (folded := re.sub(r'(?s)<details class="fold"(?:(?!<details).)*?</details>', "", page)) != page:
        page = folded
    assert page.count('<li id="h-v') < 40
    assert "Draft 10 accepted the result" in words(page)
    report = words(run.render(steps=20))
    assert ("Draft 10 accepted the result" in report, "480 older drafts too" in report) == (True, True)


def gated(run, text="Words.", manuscript=""):
    """A try with a repaired gap, an undecided check, and one planted flaw found and one missed."""
    tex = f"Let $n > 0$. Then $n \\ne 0$. {text}\n{manuscript}"
    copies = tex.replace("n > 0", "n \\ge 0", 1), tex.replace("\\ne", "=", 1)
    flaws = [
        PlantedFlaw(copy_sha256=sha256(copies[0]), start=tex.index("n > 0"), replacement="n \\ge 0"),
        PlantedFlaw(copy_sha256=sha256(copies[1]), start=tex.index("\\ne"), replacement="="),
    ]
    own = {"sha256": sha256(tex), "at": START + 20}
    gap = Finding(kind="k", severity="minor", id="F1", message=f"A gap. {text}", repair=f"Add 1. {text}")
    held = Adjudication(finding=gap, disposition="repair_checked", votes=[Vote(disposition="minor")], **own)
    recalled = Citation(label="[1]", status="recalled")
    of_copy = Finding(kind="k", severity="major", id="F2", message="Only in the copy.")
    seats, found = [PanelQuota(family="kimi", passes=2)], {"verdict": "has_errors", "findings": [of_copy]}
    run.add(
        draft("r1/compile", tex, at=10, approach=text, author=text),
        GateTerms(key="r1/gate/admission", number=1, seats=seats, checks=["scope", "sanity"], **own),
        Check(
            key="r1/gate/referee1", role="referee", model="k3", verdict="minor_gaps", findings=[gap], **own
        ),
        Check(key="r1/gate/sanity", role="sanity", verdict="could_not_tell", subject=text, **own),
        Check(key="r1/gate/citations", role="citations", verdict="no_errors", citations=[recalled], **own),
        RepairCheck(key="r1/gate/repairs", results=[held]),
        Planting(key="r1/gate/plant1", flaws=flaws),
        Check(key="r1/gate/planted1-1", sha256=sha256(copies[0]), role="planted", caught=True, **found),
        Check(
            key="r1/gate/planted1-2",
            sha256=sha256(copies[1]),
            role="planted",
            caught=False,
            verdict="no_errors",
        ),
        Measurement(key="r1/gate/measurement1", family="kimi", models=["k3"], shown=2, caught=1, missed=1),
        Ruling(key="r1/gate/ruling", accepted=False, mendable=True, reason=f"Mend it. {text}", **own),
        texts=[tex, *copies],
    )
    return tex, copies


def test_a_try_shows_what_was_checked_objected_to_repaired_planted_and_left_unchecked(tmp_path):
    run = Run(tmp_path)
    tex, _ = gated(run)
    run.add(draft("r1/mend1/compile", "mended", tex, purpose="edit"))
    said = words(history_of(run))
    for part in (
        "Submission 1: draft 1 sent back for repairs",
        "It led to draft 2 (repair",
        "referee 1: found only minor gaps",
        "raised by referee 1 (k3)",
        "Repair offered: it holds. Add 1.",
        "k3 found 1 of 2 planted flaws",
        "found the planted flaw · its reading The draft says: n > 0 The flawed copy said: n \\ge 0",
        "missed the planted flaw · its reading The draft says: \\ne The flawed copy said: =",
        "nobody read in their source: [1].",
        "checking stopped before them: comparison with the question",
        "The search for a counterexample could not tell",
    ):
        assert part in said


def test_a_planted_copy_is_never_a_draft(tmp_path):
    run = Run(tmp_path)
    tex, copies = gated(run)
    with served(run.folder.root) as console:
        page = console.get(HISTORY).text
        assert not any(it in page for it in ("Draft 2", "Only in the copy", *map(sha256, copies)))
        for pair in ((tex, copies[0]), (copies[0], tex)):
            refused = console.get(CHANGES, params={"from": sha256(pair[0]), "to": sha256(pair[1])})
            assert (refused.status_code, "has no draft" in refused.text) == (404, True)


def test_instructions_stand_in_their_place_in_time_and_a_rejection_ends_an_acceptance(tmp_path):
    run = Run(tmp_path)
    run.add(Instruction(verb="hint", text="Induct.", given_at=START + 1, at=START + 3).numbered(1))
    run.at = START + 10
    run.at_gate("hint1/r1", "first", at=START + 5)
    told = Instruction(verb="reject", text="No.", about=sha256("first"), given_at=START + 20, at=START + 21)
    run.add(told.numbered(2))
    run.at = START + 30
    run.at_gate("reject2/r1", "second", parent=sha256("first"), at=START + 25)
    for said in (words(history_of(run)), words(run.render())):
        order = ("A person gave a hint", "Submission 1: draft 1 revoked", "A person rejected draft 1")
        assert re.search(".*".join((*order, "Submission 1: draft 2")), said)
        assert re.search("Draft 1 rejected by a person.*Written for a person's hint: Induct. Draft 2", said)


def test_an_old_submission_is_a_click_away(tmp_path):
    run = Run(tmp_path)
    for n in range(14):
        run.at_gate(f"r{n}", f"text {n}")
    with served(run.folder.root) as console:
        page = console.get(HISTORY).text
        address = re.search(r'href="(\?try=[^#]*)', page)[1]
        assert ("Accepted r0." in page, "Accepted r0." in console.get(HISTORY + address).text) == (
            False,
            True,
        )


def planned(run, text=""):
    a, b = Lemma(name="base", statement=f"A holds. {text}"), Lemma(name=text or "step", statement="B holds.")
    c = Lemma(name="top", statement="C holds.", uses=[a.name, b.name])
    run.add(
        Plan(key="lemmas/plan1", lemmas=[a, b, c], outline=text),
        LemmaOutcome(key="a", lemma=a, state="checked", note=text),
        LemmaOutcome(key="b", lemma=b, state="false", note="Take n = 2."),
        LemmaOutcome(key="a again", lemma=a, state="stuck"),
    )


def test_the_lemma_graph_has_planned_lemmas_with_their_states_and_uses(tmp_path):
    run = Run(tmp_path)
    planned(run)
    for page in (history_of(run), run.render()):
        assert re.search(r'(?s)<svg class="graph.*?<a ', page)[0].count("<path") == 2
        for part in (
            "base checked A holds.",
            "step false B holds.",
            "top not proved uses lemma 1, lemma 2 C",
        ):
            assert part in words(page)


def test_boxes_do_not_overlap_and_each_is_below_what_it_uses():
    chance, lemma = random.Random(2), Lemma(name="l", statement="s")
    uses = {n: tuple(chance.sample(range(1, n), min(n - 1, chance.randrange(3)))) for n in range(1, 31)}
    drawn = drawing([ShownLemma(n, lemma, "checked", "", used, ()) for n, used in uses.items()])
    at, (width, height) = {it.number: (x, y) for it, x, y in drawn.boxes}, drawn.box
    for n, (x, y) in at.items():
        assert (0 <= x <= drawn.width - width, y + height <= drawn.height) == (True, True)
        assert all(at[used][1] + height < y for used in uses[n])
        assert all(abs(x - u) > width for m, (u, v) in at.items() if m != n and v == y)


def test_with_no_drafts_both_pages_say_so(tmp_path):
    with served(Run(tmp_path).folder.root) as console:
        assert "No draft has been written." in console.get(HISTORY).text
        assert "not yet two drafts" in console.get(CHANGES).text
        assert console.get(CHANGES, params={"to": "nothing"}).status_code == 404


@pytest.mark.slow
def test_by_keyboard_on_a_phone_from_the_tree_to_real_changes_with_markup_as_text(tmp_path, public_data):
    solutions = public_data / "batch-2" / "batch-2-AI-solutions" / "problem-01"
    first, other = ((solutions / f"submission-{name}.tex").read_text("utf-8") for name in "AB")
    run = Run(tmp_path)
    tex, _ = gated(run, MARKUP, first)
    planned(run, MARKUP)
    revised, anew = tex.replace(" and ", " AND "), f"{other}\n{MARKUP * 2}"
    run.add(
        draft("r2/compile", revised, tex, 30), draft("r3/compile", anew, revised, 40), texts=[revised, anew]
    )
    with served(run.folder.root) as console, console.page(HISTORY, viewport=NARROW) as page:

        def sound():
            fits = page.evaluate("document.documentElement.scrollWidth <= innerWidth")
            return fits and not page.locator("main :is(img, script)").count()

        for selector in (".family", ".objection", ".decision", ".lemmas ol"):
            assert "<img src=x onerror=window.ran=1>" in page.locator(selector).first.inner_text()
        assert sound()
        page.locator(".graph a").last.press("Enter")
        assert "C holds." in page.locator("li:target").inner_text()

        def changed(old, new):
            page.select_option("#pick-from", index=old)
            page.select_option("#pick-to", index=new)
            page.get_by_role("button", name="Show changes").press("Enter")
            shown = page.locator(f"#changes-{old + 1}-{new + 1}")
            shown.wait_for()
            assert sound()
            return [" ".join(shown.locator(tag).all_text_contents()) for tag in ("del", "ins")]

        removed, added = changed(1, 0)
        assert removed.replace("AND", "and").split() == added.split()
        assert removed.count("AND") == first.count(" and ") > 0
        removed, added = changed(0, 2)
        assert len(added.split()) - len(removed.split()) == len(anew.split()) - len(tex.split())
        assert "<img src=x onerror=window.ran=1>" in page.locator(".changes").text_content()


@pytest.mark.slow
def test_a_drafts_page_has_its_number_and_leads_to_its_changes(tmp_path):
    run = Run(tmp_path)
    broken = draft("r1/compile", "one", compiles=False), draft("r2/compile", "two", "one", compiles=False)
    run.add(*broken, texts=["one", "two"])
    with served(run.folder.root) as console:
        page = console.get(f"/r/out/p/p/draft/{sha256('two')}")
        assert "Draft 2, from round 2 Revision of draft 1" in words(page.text)
        address = page.url.join(re.search(r'href="([^"]*)">what changed', page.text)[1])
        assert "<del>one</del><ins>two</ins>" in console.get(address).text
