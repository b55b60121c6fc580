"""Renders a Markdown report for a pull request's comment or a job's summary.

Renders CSV and JUnit XML, with a line or an element for each check.

Writes reports into a folder.
"""

import csv
import functools
import io
import operator
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from xml.etree import ElementTree

from sdpa_cases.axes import AXES
from sdpa_harness.report.causes import distinct, failure_label, failure_lines
from sdpa_harness.report.page import page
from sdpa_harness.report.sections import printable
from sdpa_harness.report.summary import Review, at_a_glance, cut, overall, shrink_command
from sdpa_harness.report.templates import render
from sdpa_harness.results.files import write_atomically
from sdpa_harness.results.records import case_of
from sdpa_harness.results.runs import REPORT_FILES

MAX_BYTES = 65_000  # GitHub takes 65,536 characters, and a workflow adds a line.
MAX_LINE = 2000
# Ever shorter forms limit the items of an urgent section, the items of a folded one, and the lines or rows of each.
_FORMS = ((21, 21, 40), (21, 5, 20), (8, 2, 16), (3, 0, 8), (1, 0, 4))
_CUT = "\n\nThe rest does not fit here. report.html has it.\n"


def markdown(reviews: Sequence[Review]) -> str:
    worst_first = sorted(reviews, key=lambda review: -review.outcome.exit_code)
    for urgent, folded, lines in _FORMS:
        parts = []
        for review in worst_first:
            glance = at_a_glance(review)
            rest = [each for each in review.summary.sections if folded and not each.urgent and each not in glance]
            shown = [cut(each, folded, 0, 0) for each in glance if folded and not each.urgent]
            shown += [cut(each, urgent, urgent, lines) for each in glance if each.urgent]
            parts.append((review, shown, [cut(each, folded, folded, lines) for each in rest], shrink_command(review)))
        text = render("report.md.jinja", FILTERS, outcome=overall(reviews), parts=parts)
        if len(text.encode()) <= MAX_BYTES:
            return text
    return text.encode()[: MAX_BYTES - len(_CUT)].rpartition(b"\n")[0].decode() + _CUT


def _line(text: str) -> str:
    return printable(text) if len(text) <= MAX_LINE else f"{printable(text[:MAX_LINE])}..."


def _code(text: str) -> str:
    """Returns the text as a code span, in which no markup, link or mention takes effect."""
    text = _line(text) or " "
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    pad = " " if len(fence) > 1 else ""
    return f"{fence}{pad}{text}{pad}{fence}"


def _cell(text: str) -> str:
    """Returns a table cell: plain words and numbers as they are, and anything else as a code span."""
    plain = re.fullmatch(
        r"-|[-+][0-9][0-9.,]*( MB|% to [-+][0-9,]+%)|[0-9][0-9.,]*( of [0-9,]+)?|[A-Za-z ,]+(: [0-9,]+ checks?)?", text
    )
    return text if plain else _code(text).replace("|", "\\|")


FILTERS = {"code": _code, "cell": _cell, "line": _line}


_FIELDS = ("case", "backend", "guard", "status", "known", "kernel", "ratio", "fingerprint", "reason", "rerun")
_VERDICT_COLUMNS = ("fails_the_job", "changes", "findings", "messages")
# Released columns keep their places, for scripts that count them. The run follows, and then new axes.
_RELEASED_COLUMNS = """
    dtype batch heads kv_heads q_len kv_len head_dim v_dim rank broadcast huge values causal scale mask window mask_type
    mask_shape mask_fill dropout invalid grads autograd q_repeats k_repeats v_repeats grad_out_repeats q_overlap
    k_overlap v_overlap mask_overlap grad_out_overlap seed pattern data model replays softcap left right past offset
    lengths and_causal mask_keys rotary rotary_dim position_ids merged_heads scores softmax opset prescaled requests
    prefix block shuffled fused flattened pad_tokens unused host_excess q_layout k_layout v_layout mask_layout
    grad_out_layout"""
_LATER_COLUMNS = tuple(dict.fromkeys([*_RELEASED_COLUMNS.split(), "run", *AXES]))
_FORMULA = re.compile(r"(?=\s*[=+@-])(?!-[0-9e.]+$)")


def csv_table(reviews: Sequence[Review]) -> str:
    writer, fields = csv.writer(text := io.StringIO()), operator.attrgetter(*_FIELDS)
    writer.writerow(["platform", "torch", *_FIELDS, *_VERDICT_COLUMNS, *_LATER_COLUMNS])

    @functools.lru_cache(maxsize=1)  # A case's results follow each other.
    def end_of_row(case_id: str, run: str) -> list[object]:
        return _cells(map({**case_of(case_id).axes(), "run": run}.__getitem__, _LATER_COLUMNS))

    for review, name in zip(reviews, distinct(review.run.header.name for review in reviews), strict=True):
        environment = review.run.header.environment
        for check in review.judgement.checks:
            result, changes = check.result, [each.value for each in (check.change, check.side_change) if each]
            kinds, messages = [each.kind for each in result.findings], [each.message for each in result.findings]
            verdict = (check.fails_the_job, " ".join(changes), " ".join(kinds), "; ".join(messages))
            start = _cells([environment.platform, environment.torch, *fields(result), *verdict])
            writer.writerow(start + end_of_row(result.case, name))
    return text.getvalue()


def _cells(values: Iterable[object]) -> list[object]:
    return [_inert(value) if isinstance(value, str) else value for value in values]


@functools.lru_cache(maxsize=2**12)
def _inert(text: str) -> str:
    """Puts an apostrophe before text that starts like a formula, which a spreadsheet would otherwise run."""
    text = printable(text)
    return f"'{text}" if _FORMULA.match(text) else text


def junit(reviews: Sequence[Review]) -> str:
    root = ElementTree.Element("testsuites", name="sdpa-harness")
    for review in reviews:
        name, outcome = printable(review.run.header.environment.title), review.outcome
        suite = ElementTree.SubElement(root, "testsuite", name=name)
        for check in review.judgement.checks:
            result = check.result
            who = printable("-".join(filter(None, (result.backend, result.guard))))
            test = ElementTree.SubElement(suite, "testcase", classname=f"{name}.{who}", name=printable(result.case))
            if check.fails_the_job:
                failure = ElementTree.SubElement(test, "failure", type=result.status)
                failure.set("message", printable(failure_label(result)))
                failure.text = "\n".join(map(printable, failure_lines(result)))
            elif result.status != "pass":
                why = check.excuse or result.reason or result.status
                ElementTree.SubElement(test, "skipped", message=printable(why))
        if outcome.exit_code == 2 or (outcome.exit_code and suite.find("testcase/failure") is None):
            test = ElementTree.SubElement(suite, "testcase", classname=name, name="the run as a whole")
            ElementTree.SubElement(test, "error", message=printable(outcome.verdict))
        suite.set("tests", str(len(suite)))
        for total, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
            suite.set(total, str(len(list(suite.iter(tag)))))
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"


_RENDERERS = {"markdown": markdown, "html": page, "junit": junit, "csv": csv_table}


def write_reports(reviews: Sequence[Review], folder: Path, formats: Iterable[str] = ("markdown", "html")) -> None:
    for name in formats:
        write_atomically(folder / REPORT_FILES[name], [_RENDERERS[name](reviews).encode(errors="backslashreplace")])
