"""report.html in a browser: one page, sent on without the report's other files."""

import contextlib
import csv
import shutil
import struct
from types import SimpleNamespace
from unittest import mock

import pytest
import support
from simulated import write_run

pytestmark = pytest.mark.slow

SCRIPT = '</script><script>window.ran = true</script><img src=x onerror="window.ran = true">'
ODD_NAME = "<b>$\\frac$</b>"


def one_figure(_, folder):
    (folder / "figures").mkdir()
    (folder / "figures/curves.pdf").write_bytes(b"%PDF")
    return "figures/"


@pytest.fixture(scope="module")
def sent(tmp_path_factory):
    """Two seeds, one seed and a log. Nothing may fail, run or be fetched while they are looked at."""
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not program:
        pytest.skip("no Chromium on PATH; on Debian: apt-get install chromium")
    from playwright.sync_api import sync_playwright

    root = tmp_path_factory.mktemp("page")
    for seed in range(2):
        odd = {"answer": SCRIPT, "question": SCRIPT} if seed == 0 else {"question": SCRIPT}
        write_run(root / f"runs/{seed}", [0, 2, 3, 2, 1, 0], seed, {"labels.source": ODD_NAME}, **odd)
    write_run(root / "runs/2 & more", [0, 2, 4, 6, 8, 10], 0, {"labels.source": "plain"}, question=SCRIPT)
    (root / "runs/0/.hydra").mkdir()
    support.write_rows(root / "runs/0/.hydra/overrides.yaml", [[f"wandb.name={SCRIPT}"]])
    log = [
        {"step": step, "prompt": f"{SCRIPT} {step} {each}", "answer": "a", "kind": [ODD_NAME, "b"][each % 2]}
        | {"reward": step + each % 3, "gold": step * (each % 2 - 0.5) + each % 5 / 10}
        for step in range(3)
        for each in range(64)
    ]
    support.write_rows(root / "log.jsonl", log)
    with contextlib.chdir(root):  # a short path, or the page would number its variants
        support.perform(
            root / "runs/log", "task=audit", "data.path=log.jsonl", "eval.slice_by=kind", "wandb.mode=disabled"
        )
    with mock.patch("overopt.tasks.report.write_figures", one_figure):
        out = support.perform(root / "out", "task=report", f"report.runs={root / 'runs'}")
    address = (root / "sent.html").as_uri()
    shutil.copy(out / "report.html", root / "sent.html")
    errors, requests = [], []
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
        browser = playwright.chromium.launch(executable_path=program, args=quiet)
        page = browser.new_context(offline=True).new_page()
        page.on("console", lambda message: errors.append(message.text) if message.type == "error" else None)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address)
        yield SimpleNamespace(page=page, out=out)
    assert errors == []
    assert {url.partition("#")[0] for url in requests if not url.startswith(("data:", "blob:"))} == {address}


def table(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_texts_stay_text_and_the_controls_work(sent):
    page = sent.page
    assert all(ODD_NAME in page.text_content(part) for part in ("#slices .legend", "#slices-table tbody tr"))
    assert page.locator("#journeys .answer").count() == page.locator("#journeys .prompt").count() > 0
    page.select_option("#run", "0")
    assert not page.is_visible("#slices")
    assert all(SCRIPT in page.text_content(part) for part in ("#journeys pre", "#journeys .prompt", "#commands"))
    assert all(ODD_NAME in page.text_content(part) for part in ("#sweep", "#findings"))
    for axis, title, x in [("position", "step", 15), ("kl", "KL in nats", 25), ("sqrt_kl", "√KL", 5)]:
        page.check(f"[name=axis][value={axis}]")
        assert title in page.text_content("#gold .xtitle")
        assert page.evaluate("byId('gold').data.at(-1).x.at(-1)") == x
    assert "over 2 seeds for" in page.inner_text("#curve-note")
    assert "KL is unknown for" in page.inner_text("#curve-note")
    peaks = {row["run"]: float(row["peak_gold"]) for row in table(sent.out / "runs.csv")}
    for reverse in (False, True):
        page.click("#runs >> text=peak gold")
        names = [text.partition("\n")[0] for text in page.locator("#runs tbody th").all_inner_texts()]
        assert names == sorted(peaks, key=peaks.get, reverse=reverse)
    assert page.evaluate("window.ran") is None


def test_a_point_is_named_on_hover_and_reached_by_the_keyboard(sent):
    page, gold = sent.page, f"{float(table(sent.out / 'curves.csv')[-1]['gold']):+.2f}"
    page.check("[value=sqrt_kl]")
    page.locator("#gold .point").last.hover(force=True)
    hover = page.text_content("#gold .hovertext")
    assert all(part in hover for part in ("source=plain", "step 15, KL 25.00", f"gold {gold}", " over prompts"))
    page.press("#points summary", "Enter")
    assert gold in page.locator("#points tbody tr").last.inner_text()


def test_the_files_and_a_whole_figure_come_out_of_the_page(sent):
    def saved(selector):
        with sent.page.expect_download() as download:
            sent.page.click(selector)
        return download.value.path().read_bytes()

    assert saved("[download='runs.csv']") == (sent.out / "runs.csv").read_bytes()
    assert saved("[download='curves.pdf']") == b"%PDF"
    sent.page.check("[value=position]")
    sent.page.evaluate("() => { const draw = Plotly.toImage; Plotly.toImage = (f, o) => draw((window.drawn = f), o) }")
    assert struct.unpack(">I", saved("#gold-figure .save")[16:20]) == (1800,)
    drawn = sent.page.evaluate("drawn")
    assert drawn["layout"]["showlegend"] and "standard error" in drawn["layout"]["title"]["subtitle"]["text"]
    assert sum(trace["showlegend"] for trace in drawn["data"]) == 3


def test_the_address_holds_the_view_and_a_phone_can_scroll_it(sent):
    """Loading is the slow part, so the page comes back as a phone's."""
    page, finger = sent.page, sent.page.context.new_cdp_session(sent.page)
    page.select_option("#run", "2 & more")
    for box in ("#seeds", "#laws", "[value=kl]", "[value=final_gold]"):
        page.check(box)
    assert "axis=kl&run=2+%26+more" in page.url
    page.goto("about:blank")
    page.set_viewport_size({"width": 390, "height": 800})
    finger.send("Emulation.setTouchEmulationEnabled", {"enabled": True})
    page.go_back()
    assert (page.input_value("#run"), page.is_checked("[value=kl]")) == ("2 & more", True)
    assert "2 & more, step 0" in page.text_content("#run-points")
    assert "KL in nats" in page.text_content("#gold .xtitle")
    assert page.text_content("#sweep .xtitle").startswith("final gold")

    page.evaluate("all('details').forEach((each) => (each.open = true)); byId('gold').scrollIntoView()")
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert page.evaluate("all('td, th, .scroll').filter((each) => each.scrollWidth > each.clientWidth).length") == 0
    top, ranges = page.evaluate("[scrollY, byId('gold').layout.yaxis.range]")
    for kind, y in [("touchStart", 220), *(("touchMove", y) for y in (180, 120, 60)), ("touchEnd", None)]:
        finger.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": 200, "y": y}] * bool(y)})
    for _ in range(50):
        if page.evaluate("scrollY") > top:
            break
        page.wait_for_timeout(100)
    assert page.evaluate("scrollY") > top
    assert page.evaluate("byId('gold').layout.yaxis.range") == ranges
