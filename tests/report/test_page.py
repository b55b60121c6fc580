"""The HTML page, as a reader uses it in a browser."""

import re
import shutil

import pytest

import builders
from builders import CASE, check_here, make_result, make_run
from sample_kernels import correct
from sdpa_cases import Case, grid
from sdpa_harness.report.formats import write_reports
from sdpa_harness.results.known_issues import KnownIssue
from sdpa_harness.results.records import Finding, outside_kernel_finding

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
pytestmark = pytest.mark.slow

MARKUP = "</script><img src=x onerror=\"document.title='markup'\"><!-- &a=1#%"
LINK = "https://example.org/issues/7?a=1&b=2"
ISSUE = KnownIssue(id="old-fault", explanation="It rounds twice.", link=LINK, backends=["cpu"], findings=["mismatch"])
CASES = grid(dtype=["fp16", "bf16"], head_dim=[8, 16, 128], q_len=range(5, 205, 5))
LAPTOP = {"width": 1280, "height": 720}
PHONE = {"width": 360, "height": 740}


def review(results, before=None, rules=None, **environment):
    return builders.review(
        make_run(*results, rules={"issues": {ISSUE.id: ISSUE.note}, **(rules or {})}, **environment), before
    )


def passing(case_id=CASE, backend="cpu"):
    return make_result("pass", case_id, backend, ratio=0.25)


def tonight(case, backend):
    """`mine` is wrong past 64 rows, and the more so the longer. `cpu` has a known fault, and has lost a head dim."""
    problem = case.problem
    if backend == "mine" and problem.q_len > 64:
        return make_result("fail", case.id, backend, ratio=problem.q_len * problem.head_dim)
    if backend == "cpu" and problem.head_dim == 128:
        return make_result("unsupported", case.id, backend, reason="Head Dim too large")
    if backend == "cpu" and problem.q_len == 5:
        return make_result("fail", case.id, backend, ratio=1e9, known=ISSUE.id)
    return passing(case.id, backend)


@pytest.fixture(scope="module")
def regressed():
    results = [tonight(case, backend) for case in CASES for backend in ("cpu", "mine")]
    return review(results, [each if each.known else passing(each.case, each.backend) for each in results])


@pytest.fixture(scope="module")
def tab():
    """All tests share it, since a new tab costs more than most of them."""
    if not shutil.which("chromium"):
        pytest.skip("needs chromium")
    with playwright.sync_playwright() as driver:
        chromium = driver.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        page, trouble = chromium.new_page(offline=True, permissions=["clipboard-read", "clipboard-write"]), []
        page.on("request", lambda request: "report.html" in request.url or trouble.append(request.url))
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("console", lambda message: trouble.append(message.text))
        yield page, trouble


@pytest.fixture
def show(tab, tmp_path_factory):
    """Opens the page of some reviews. It may load nothing else, and may log no error."""
    page, trouble = tab
    trouble.clear()
    page.set_viewport_size(LAPTOP)
    page.emulate_media(color_scheme="light")

    def opened(*reviews, view=""):
        write_reports(reviews, folder := tmp_path_factory.mktemp("page"), ["html"])
        page.goto((folder / "report.html").as_uri() + view)
        if any(each.run.results for each in reviews):
            expect(page.locator("#count")).to_contain_text("check")
        return page

    yield opened
    assert trouble == []


def expect_listed(page, count):
    expect(page.locator("#count")).to_have_text(re.compile(f"^{count} of "))


def test_the_first_screen_names_what_broke_and_how_to_repeat_it(show, regressed):
    page = show(regressed)
    wrong, lost = page.locator("#broken .cause").all()
    expect(page.locator("#verdict")).to_contain_text(
        "168 of 400 executed checks show something new that is wrong, and 80 of"
    )
    expect(wrong.locator("summary")).to_have_text(re.compile(r"mine: wrong output.*\s+new failure\s*168 checks"))
    expect(lost.locator("summary")).to_have_text(re.compile(r"cpu.*Head Dim too large\s+lost support\s*80 checks"))
    for part in (wrong.locator(".command"), lost.locator(".command"), page.get_by_text("No GPU kernel ran").nth(1)):
        expect(part).to_be_in_viewport(ratio=1)
    expect(lost.locator("code")).to_have_text(re.compile("^sdpa-harness run --case .*-d128 --backend cpu "))


def test_a_clean_report_says_that_no_gpu_kernel_ran_and_which_failures_are_expected(show):
    page = show(review([passing(backend="math"), make_result("fail", known=ISSUE.id)]))
    assert page.title() == "SDPA harness: OK"
    expect(page.locator("#untested").get_by_text("No GPU kernel ran")).to_be_in_viewport()
    expect(page.locator("#expected").get_by_text(ISSUE.explanation)).to_be_in_viewport()
    expect(page.locator("#expected").get_by_role("link", name=LINK)).to_have_attribute("href", LINK)
    page.set_viewport_size(PHONE)
    expect(page.locator("header").get_by_text("No GPU kernel ran")).to_be_in_viewport()


def test_every_count_agrees_with_the_verdict_and_with_its_list(show, regressed):
    page = show(regressed)
    assert page.locator("#ran a.bad").all_inner_texts() == ["80 fail the job", "168 fail the job"]
    assert page.locator("th:text-is('fail')").count() == 0
    links = page.locator("#overview a[href^='#checks?']").all()
    assert len(links) == 11
    for link in links:
        link.dispatch_event("click")
        expect_listed(page, re.search(r"\d+", link.inner_text())[0])


def test_failures_that_are_no_wrong_answers_are_counted_too(show):
    broke_off = make_result("error", backend="math")
    broke_off.findings = [outside_kernel_finding("the disk was full")]
    drifted = make_result("pass", ratio=0.9)
    rules = {"fail_on": ["less-accurate", "missing"], "required": ["flash"]}
    page = show(review([broke_off, drifted], [passing(), passing(backend="default")], rules))
    assert page.title() == "SDPA harness: INCOMPLETE"
    counts = page.locator("#ran .counts").all_inner_texts()
    assert counts == ["1 fails --fail-on", "required, and has no check", "1 has no verdict"]
    for words in (
        "less accurate",
        "the disk was full",
        "only in the baseline (1)",
        f"default: 1 check, such as {CASE}",
    ):
        expect(page.locator("#broken")).to_contain_text(words)

    page = show(review([]))
    expect(page.locator("#verdict")).to_have_text("no check was executed")


def test_the_heat_map_shows_sizes_and_each_cell_lists_what_it_counts(show, regressed):
    page = show(regressed)
    ranges = ["5-8", "9-16", "17-32", "33-64", "65-128", "129-256"]
    assert page.locator("#heat [scope=col]").all_inner_texts() == ranges
    page.select_option("#rows", "head_dim")
    page.select_option("#columns", "backend")
    expect(page.locator("#heat [scope=row]")).to_have_text(["8", "16", "128"])
    cells = page.locator("#heat button")
    expect(cells.nth(0).locator("*")).to_have_text(["2 accounted for", "80 of 80 ran"])
    expect(cells.nth(4).locator("*")).to_have_text(["80 fail the job", "0 of 80 ran"])

    cells.nth(4).click()
    expect_listed(page, 80)
    expect(page.locator(".chip")).to_have_text(["head_dim: 128", "backend: cpu"])
    expect(page.locator("[name=backend]")).to_have_value("cpu")
    expect(cells.nth(4)).to_have_attribute("aria-pressed", "true")

    page.select_option("#rows", "q_len")
    page.locator(".chip").first.click()
    expect_listed(page, 240)
    expect(cells.nth(1).locator("*")).to_have_text(["25% of budget", "6 of 6 ran"])
    cells.nth(1).click()
    expect_listed(page, 6)


def test_a_cell_of_any_colour_says_how_many_of_its_checks_ran(show):
    results = [make_result("fail", backend="a"), make_result("fail", backend="b", known=ISSUE.id), passing(backend="c")]
    for backend in "abcd":
        results += [
            make_result("unsupported", CASES[0].id, backend),
            make_result("out_of_memory", CASES[1].id, backend),
        ]
    page = show(review(results), view="#checks?rows=backend&columns=guard")
    expect(page.locator("#heat span")).to_have_text(["1 of 3 ran"] * 3 + ["0 of 2 ran"])


def test_the_worst_come_first(show):
    results = [make_result("fail", case.id, ratio=2 + number) for number, case in enumerate(CASES[:150])]
    results += [
        make_result("fail", backend="mild", kind="nan_lost"),
        make_result("error", backend="raises"),
        make_result("fail", backend="known", ratio=1e9, known=ISSUE.id),
        make_result("fail", backend="nan", kind="nonfinite"),
        make_result("crash", backend="dies", kind="crash"),
        passing(backend="exact"),
        make_result("pass", backend="close", ratio=0.9),
    ]
    page = show(review(results))
    expect(page.locator("#count")).to_have_text("157 of 157 checks; the worst 100 are listed")
    errors = page.locator("#list .error").all_inner_texts()
    assert errors[:2] == ["wrong", "wrong output, not finite"]
    assert [int(re.search(r"(\d+). budget", text)[1]) for text in errors[2:]] == list(range(151, 53, -1))
    page.click("#more")
    assert page.locator("#list .who").all_inner_texts()[-5:] == ["raises", "mild", "known", "close", "exact"]
    expect(page.locator("#more")).to_be_hidden()


def test_a_check_without_a_stored_command_has_one_to_copy(show, regressed):
    page = show(regressed, view="#checks?status=unsupported&q_len=10&dtype=bf16")
    page.click("#list summary")
    expect(page.locator("#list .explanation")).to_contain_text(
        "baseline: pass at 0.25 times the allowed error; now: unsupported"
    )
    page.locator("#list").get_by_role("button", name="Copy").click()
    expect(page.locator("#list button")).to_have_text("Copied")
    command = "sdpa-harness run --case bf16-b2-h3-lq10-lk10-d128 --backend cpu --guard none --device cpu"
    assert page.evaluate("navigator.clipboard.readText()") == command

    page.evaluate("Object.defineProperty(navigator, 'clipboard', {value: undefined, configurable: true})")
    page.locator("#broken button").first.click()
    expect(page.locator("#broken button").first).to_have_text("Copied")
    page.evaluate("delete navigator.clipboard")
    assert page.evaluate("navigator.clipboard.readText()") == page.locator("#broken code").first.inner_text()


def test_a_view_is_a_link_that_survives_reload_and_back(show, regressed):
    page = show(regressed)
    page.select_option("[name=backend]", "mine")
    page.locator("#search").press_sequentially("BF16 Lq10-")
    page.select_option("#columns", "head_dim")
    page.locator("nav").get_by_text("Details").click()
    page.reload()
    expect_listed(page, 3)
    expect(page.locator("#search")).to_have_value("BF16 Lq10-")
    expect(page.locator("#heat [scope=col]")).to_have_text(["8", "16", "128"])

    page.go_back()
    expect(page.locator("#columns")).to_have_value("kv_len range")
    page.go_back()
    expect_listed(page, 240)
    expect(page.locator("#search")).to_have_value("")
    expect(page.locator("[name=backend]")).to_have_value("mine")
    page.go_back()
    expect_listed(page, 480)
    expect(page.locator("[name=backend]")).to_have_value("any")

    page.goto(page.url + "#checks?search=head+dim+TOO")
    expect_listed(page, 80)
    page.goto(page.url + "&backend=gone&rows=nonsense&constructor=1")
    expect_listed(page, 0)
    expect(page.locator(".chip").first).to_have_text("backend: gone")


def test_the_keyboard_enters_uses_and_leaves_the_heat_map(show, regressed):
    page = show(regressed)
    page.focus("#columns")
    for key in ("Tab", "ArrowDown", "ArrowDown", "ArrowRight", "Space"):
        page.keyboard.press(key)
    expect(page.locator(".chip")).to_have_text(["dtype: fp16", "kv_len range: 9-16"])
    expect(page.locator("#heat [aria-pressed=true]")).to_be_focused()
    page.keyboard.press("Tab")
    expect(page.locator("#list summary").first).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("#list .explanation")).to_be_visible()


@pytest.mark.parametrize("sides", ["rows=q_len&columns=head_dim", "rows=head_dim&columns=q_len"])
def test_the_arrow_keys_reach_every_cell_of_a_sparse_map(show, sides):
    # The last two cells share no row or column with any other.
    places = [(1, 8), (1, 32), (3, 8), (3, 64), (2, 16), (4, 128)]
    results = [make_result("fail", Case.of(q_len=rows, head_dim=dim).id) for rows, dim in places]
    page = show(review(results), view=f"#checks?{sides}")
    page.focus("#columns")
    page.keyboard.press("Tab")
    reached = [page.locator(":focus").get_attribute("data-cell")]
    for cell in reached:
        for key in ("ArrowUp", "ArrowDown", "ArrowLeft", "ArrowRight"):
            page.focus(f"[data-cell='{cell}']")
            page.keyboard.press(key)
            reached += {page.locator(":focus").get_attribute("data-cell")} - set(reached)
    assert len(reached) == len(places)


def is_uncovered(element):
    """Returns whether all of the element is on the screen, with nothing drawn over it."""
    return element.evaluate("""element => {
        const { left, top, width, height } = element.getBoundingClientRect(), steps = [0.05, 0.25, 0.5, 0.75, 0.95];
        const at = (x, y) => document.elementFromPoint(left + x * width, top + y * height);
        return steps.every(x => steps.every(y => element.contains(at(x, y))));
    }""")


@pytest.mark.parametrize("sides", ["q_len&columns=kv_len", "backend&columns=kv_len", "q_len&columns=backend"])
def test_a_phone_opens_on_a_red_cell_whose_labels_stay_readable(show, tab, sides):
    *right, wrong = grid(q_len=range(1, 31), kv_len=range(1, 11))
    results = [*(passing(case.id) for case in right), make_result("fail", wrong.id, "module" * 30)]
    tab[0].set_viewport_size(PHONE)
    page = show(review(results), view=f"#checks?rows={sides}")
    labels = [page.locator(f"#heat [scope={scope}]").last for scope in ("row", "col")]
    assert [is_uncovered(each) for each in (page.locator("#heat .bad"), *labels)] == [True] * 3
    page.locator("#heat .bad").focus()
    for key in ["ArrowUp"] * 20 + ["ArrowLeft"] * 5:
        page.keyboard.press(key)
        assert is_uncovered(page.locator(":focus"))


def test_the_map_finds_its_red_cell_without_moving_the_page(show, tab):
    cases = grid(kv_len=[2**power for power in range(10)])
    tab[0].set_viewport_size({"width": 360, "height": 400})
    page = show(review([*(passing(case.id) for case in cases[:-1]), make_result("fail", cases[-1].id)]))
    assert page.evaluate("scrollY") == 0
    page.locator("nav a").first.click()
    assert is_uncovered(page.locator("#heat .bad"))


def test_a_search_for_the_words_on_a_cause_finds_its_checks(show):
    cases = grid(v_layout=["contiguous", "bshd"], q_len=range(5, 25))
    results = [passing(case.id) for case in cases if "bshd" not in case.id]
    results += [make_result("fail", case.id) for case in cases if "bshd" in case.id]
    results += [make_result("fail", backend="mild", kind="nan_lost"), make_result("fail", known=ISSUE.id)]
    page = show(review(results))
    cards = page.locator(".cause > summary").all()
    assert len(cards) == 3
    searches = [(" ".join(card.locator("span").all_inner_texts()), card.locator("a").inner_text()) for card in cards]
    for words, count in [*searches, (f'"{ISSUE.explanation}"', "1 check")]:
        page.fill("#search", "nothing-has-this")
        expect_listed(page, 0)
        page.fill("#search", words)
        expect_listed(page, count.split()[0])


def test_a_changed_verdict_names_its_guard(show):
    guarded = make_result(guard="mine:guard")
    page = show(review([passing(), guarded], [make_result("fail"), guarded], {"fail_on": ["guard-verdict"]}))
    for place in ("#broken", "aside"):
        expect(page.locator(place).get_by_text("mine:guard on cpu: was needed, is now not needed")).to_be_visible()


def test_a_reason_is_whole(show):
    advice = "Pad the head dim with zeros, and slice the output afterwards. " * 4
    reasons = [f"No kernel fits. Got {dim}. {advice}That is all." for dim in (8, 16)] + ["No kernel fits. Use fp16."]
    results = [make_result("unsupported", case.id, reason=each) for case, each in zip(CASES, reasons, strict=False)]
    page = show(review([passing(), *results]), view="#checks?status=unsupported")
    expect(page.locator("#list .error")).to_have_text(reasons)
    page.click("#untested summary")
    lines = [f"2 checks, such as: {reasons[0]}", f"1 check: {reasons[2]}"]
    assert page.locator("#untested details li").all_inner_texts() == lines


def test_it_fits_a_phone_and_follows_dark_mode(show, regressed):
    long_name = review([make_result("fail", backend="module" * 30)], platform="cuda-sm90")
    page = show(regressed, long_name, view="#checks?columns=q_len")
    page.set_viewport_size(PHONE)
    page.click("#list summary")
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]

    def brightness(of):
        return sum(map(int, re.findall(r"\d+", page.evaluate(f"getComputedStyle(document.body).{of}")))) / 3

    assert brightness("color") < 64 < 192 < brightness("backgroundColor")
    page.emulate_media(color_scheme="dark")
    assert brightness("backgroundColor") < 64 < 192 < brightness("color")


def test_users_text_stays_text_and_only_web_addresses_are_links(show):
    failure = make_result("fail", backend=MARKUP, guard=MARKUP, kernel=MARKUP, rerun=MARKUP)
    message = f"{MARKUP} javascript:void(0) file:///tmp/log ({LINK})."
    failure.findings = [Finding("mismatch", message, MARKUP, shape=(2, 2), where=["#.", "##"])]
    reviews = [review([failure], platform=MARKUP) for _ in range(2)]
    reviews[0].run.header.label = reviews[1].run.header.label = MARKUP
    page = show(*reviews)
    page.locator("#ran a.bad").last.click()
    expect_listed(page, 1)
    page.click("#list summary")
    for place in ("#broken", "#list"):
        expect(page.locator(f"{place} pre").first).to_contain_text(message)
    addresses = page.locator("a:not([href^='#'])").evaluate_all("links => links.map(each => each.href)")
    assert (set(addresses), page.locator("img").count(), page.title()) == ({LINK}, 0, "SDPA harness: FAILED")


def test_the_picture_shows_the_edge_of_a_tile_and_an_older_run_still_has_one(show):
    def wrong_corners(query, key, value):
        out = correct(query, key, value)
        out[1, :, 64:, 8:] += 1
        out[1, :, :16, :4] += 1
        return out

    def places(page):
        return page.locator("#broken svg").first.locator("title").all_text_contents()

    result = check_here(wrong_corners, q_len=96)
    page = show(review([result]))
    assert places(page) == ["rows 0-15, features 0-3: wrong", "rows 64-95, features 8-15: wrong"]
    assert page.locator("#broken .row-edge").all_text_contents() == ["16", "64", "0", "96"]
    assert page.locator("#broken .strip .wrong").first.get_attribute("title") == "item 1"
    expect(page.locator("#broken figcaption")).to_have_text(re.compile(r"Where in out\[1, \d\]"))

    for finding in result.findings:
        finding.picture = None
    strips = show(review([result])).locator("#broken .dim")
    assert strips.all_inner_texts() == ["items", "heads", "rows", "features"]
