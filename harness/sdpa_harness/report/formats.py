"""Writes a report's files: Markdown for a pull request's comment, the HTML page, and CSV and JUnit XML tables."""

import csv
import functools
import io
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from xml.etree import ElementTree

from sdpa_cases.axes import AXES
from sdpa_harness.report.causes import failure_label, failure_lines, group_by, number_repeats
from sdpa_harness.report.comment import markdown
from sdpa_harness.report.page import page
from sdpa_harness.report.sections import printable
from sdpa_harness.report.summary import RunReport
from sdpa_harness.results.files import write_atomically
from sdpa_harness.results.judge import JudgedCheck
from sdpa_harness.results.records import case_of
from sdpa_harness.results.runs import REPORT_FILES

USUAL_FORMATS = ("markdown", "html")
_MAX_JUNIT_BYTES = 25 * 10**6  # GitLab reads no file above 30 MB.

_FIELDS = ("case", "backend", "guard", "status", "known", "kernel", "ratio", "fingerprint", "reason", "rerun")
_VERDICT_COLUMNS = ("fails_the_job", "changes", "findings", "messages")
# Columns of earlier releases keep their positions, which scripts rely on. The `run` column and newer axes follow.
_RELEASED_COLUMNS = """
    dtype batch heads kv_heads q_len kv_len head_dim v_dim rank broadcast huge values causal scale mask window mask_type
    mask_shape mask_fill dropout invalid grads autograd q_repeats k_repeats v_repeats grad_out_repeats q_overlap
    k_overlap v_overlap mask_overlap grad_out_overlap seed pattern data model replays softcap left right past offset
    lengths and_causal mask_keys rotary rotary_dim position_ids merged_heads scores softmax opset prescaled requests
    prefix block shuffled fused flattened pad_tokens unused host_excess q_layout k_layout v_layout mask_layout
    grad_out_layout"""
_LATER_COLUMNS = tuple(dict.fromkeys([*_RELEASED_COLUMNS.split(), "run", *AXES]))
_FORMULA = re.compile(r"(?=\s*[=+@-])(?!-[0-9e.]+$)")


def write_reports(
    reports: Sequence[RunReport], folder: Path, formats: Iterable[str] = USUAL_FORMATS, gaps: Sequence[str] = ()
) -> None:
    """`gaps` say which runs are missing."""
    renderers: dict[str, Callable[..., str]] = {"markdown": markdown, "html": page, "junit": junit}
    for name in formats:
        text = csv_table(reports) if name == "csv" else renderers[name](reports, gaps)
        write_atomically(folder / REPORT_FILES[name], [text.encode(errors="backslashreplace")])


def csv_table(reports: Sequence[RunReport]) -> str:
    text = io.StringIO()
    writer, fields = csv.writer(text), operator.attrgetter(*_FIELDS)
    writer.writerow(["platform", "torch", *_FIELDS, *_VERDICT_COLUMNS, *_LATER_COLUMNS])

    @functools.lru_cache(maxsize=1)  # A case's results follow each other.
    def end_of_row(case_id: str, run: str) -> list[object]:
        case = case_of(case_id)
        values = {**({"model": case.problem.function} if case.problem.function else case.axes()), "run": run}
        return _csv_cells(values.get(name) for name in _LATER_COLUMNS)

    for report, name in zip(reports, number_repeats(report.run.header.name for report in reports), strict=True):
        environment = report.run.header.environment
        for check in report.judgement.checks:
            result, changes = check.result, [change.value for change in check.changes]
            kinds, messages = [each.kind for each in result.findings], [each.message for each in result.findings]
            verdict = (check.fails_the_job, " ".join(changes), " ".join(kinds), "; ".join(messages))
            start = _csv_cells([environment.platform, environment.torch, *fields(result), *verdict])
            writer.writerow(start + end_of_row(result.case, name))
    return text.getvalue()


def _csv_cells(values: Iterable[object]) -> list[object]:
    return [_escape_formula(value) if isinstance(value, str) else value for value in values]


@functools.lru_cache(maxsize=2**12)
def _escape_formula(text: str) -> str:
    """Puts an apostrophe before text that starts like a formula, which a spreadsheet would otherwise run."""
    text = printable(text)
    return f"'{text}" if _FORMULA.match(text) else text


def junit(reports: Sequence[RunReport], gaps: Sequence[str] = ()) -> str:
    """Gives each check a test. If that is too large, a test stands for a cause, or for a backend's other checks."""
    text = _junit(reports, gaps, lambda report: ((check, check.result.case) for check in report.judgement.checks))
    fits = len(text.encode(errors="backslashreplace")) <= _MAX_JUNIT_BYTES
    return text if fits else _junit(reports, gaps, _grouped_tests)


def _grouped_tests(report: RunReport) -> Iterator[tuple[JudgedCheck, str]]:
    causes = [cause for cause in report.causes if cause.example.fails_the_job]
    for cause, title in zip(causes, number_repeats(cause.title for cause in causes), strict=True):
        yield cause.example, title
    others = (check for check in report.judgement.checks if not check.fails_the_job)
    for (*_, verdict), checks in group_by(others, lambda each: (*each.result.key[1:], each.verdict)).items():
        yield checks[0], f"all checks: {verdict.name.lower().replace('_', ' ')}"


def _junit(
    reports: Sequence[RunReport],
    gaps: Sequence[str],
    tests_of: Callable[[RunReport], Iterable[tuple[JudgedCheck, str]]],
) -> str:
    root = ElementTree.Element("testsuites", name="sdpa-harness")
    for report in reports:
        name, outcome = printable(report.run.header.environment.title), report.outcome
        suite = ElementTree.SubElement(root, "testsuite", name=name)
        for check, title in tests_of(report):
            result = check.result
            target = printable(f"{result.backend}-{result.guard}" if result.guard else result.backend)
            test = ElementTree.SubElement(suite, "testcase", classname=f"{name}.{target}", name=printable(title))
            if check.fails_the_job:
                failure = ElementTree.SubElement(test, "failure", type=result.status)
                failure.set("message", printable(failure_label(result)))
                failure.text = "\n".join(map(printable, failure_lines(result)))
            elif result.status != "pass":
                why = check.why_expected or result.reason or result.status
                ElementTree.SubElement(test, "skipped", message=printable(why))
        if outcome.exit_code == 2 or (outcome.exit_code and suite.find("testcase/failure") is None):
            test = ElementTree.SubElement(suite, "testcase", classname=name, name="the run as a whole")
            ElementTree.SubElement(test, "error", message=printable(outcome.verdict))
        suite.set("tests", str(len(suite)))
        for total, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
            suite.set(total, str(len(list(suite.iter(tag)))))
    for gap in map(printable, gaps):
        suite = ElementTree.SubElement(root, "testsuite", name="missing runs", tests="1", errors="1")
        ElementTree.SubElement(ElementTree.SubElement(suite, "testcase", name=gap), "error", message=gap)
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"
