import shutil

import pytest

from builders import make_result, make_run
from sdpa_cases import grid
from sdpa_harness.report.formats import write_reports
from sdpa_harness.report.summary import Review
from sdpa_harness.results.policy import Policy
from sdpa_harness.results.records import Finding

pytestmark = pytest.mark.slow

HOSTILE = "</script><img src=x onerror=\"document.title='owned'\"><!--"


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    if not shutil.which("chromium"):
        pytest.skip("needs chromium")
    from playwright.sync_api import sync_playwright

    def result(case, backend):
        if backend == "math" or case.layouts.v == "contiguous" or case.problem.mask == "none":
            return make_result("pass", case.id, backend, ratio=0.25)
        finding = Finding("mismatch", HOSTILE, "out", shape=(2, 3, 4, 2), where=["##", "###", "...#", "##"])
        failure = make_result("fail", case.id, backend, ratio=9)
        failure.findings = [finding]
        return failure

    cases = grid(v_layout=["contiguous", "bshd"], mask=["none", "holes"], dtype=["fp16", "bf16"], q_len=range(1, 21))
    results = [result(case, backend) for case in cases for backend in ("math", HOSTILE)]
    reviews = [Review.of(make_run(*results, platform=name), Policy()) for name in ("cuda-sm90", "rocm-gfx942")]
    write_reports(reviews, folder := tmp_path_factory.mktemp("report"))
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(offline=True)
        page.trouble = []
        page.on("request", lambda request: request.url.endswith("report.html") or page.trouble.append(request.url))
        page.on("pageerror", lambda error: page.trouble.append(error))
        page.on("console", lambda message: page.trouble.append(message.text))
        page.goto((folder / "report.html").as_uri())
        yield page


def test_the_page_stands_alone_filters_and_keeps_text_as_text(page):
    assert page.title() == "SDPA harness: FAILED"
    assert page.locator("#overview td.bad").count() == page.locator("#overview td.good").count() == 2
    assert page.inner_text("#count").startswith("640 of 640 checks")
    assert page.locator("#heat td").all_inner_texts() == ["80 of 160", "0.25", "0.25", "0.25"]

    page.select_option("[name=run]", index=1)
    page.select_option("[name=dtype]", label="bf16")
    page.fill("[type=search]", "lq7- ")
    page.click("#heat .failing")
    assert page.inner_text("#count") == "2 of 640 checks"
    page.click("#checks summary")
    first = page.locator("#checks details").first
    assert HOSTILE in first.inner_text()
    assert "row 3 (of 0-3)" in first.inner_text()
    assert first.locator(".strip").nth(2).locator(".wrong").count() == 1
    assert (page.locator("img").count(), page.trouble) == (0, [])
