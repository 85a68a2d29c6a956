import json
import shutil

import numpy as np
import pytest
from made_up import Machine
from test_traces import CSV, made_up, save

import stepwatch
from stepwatch._render import page, perfetto

HOSTILE = '</script><img src=x onerror="window.broken=1"><a href="http://127.0.0.1:9/">'


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("google-chrome")
    if path is None:
        pytest.skip("there is no Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


def opened(browser, report, folder, **options):
    (folder / "page.html").write_text(page.render(report), encoding="utf-8")
    tab, faults = browser.new_page(**options), []
    tab.on("pageerror", faults.append)
    tab.on("request", lambda request: request.url.startswith(("file:", "data:")) or faults.append(request.url))
    tab.goto((folder / "page.html").as_uri())
    tab.wait_for_selector(".main-svg")
    assert faults == []
    return tab


@pytest.fixture
def run(tmp_path):
    machine = Machine(device=True)
    machine.notes[1]["source"] = machine.notes[1]["source"].replace("item())", f"item())  # {HOSTILE}")
    for _ in range(40):
        machine.step(fetch=15, work=(10, 20), wait=True)
    return stepwatch.load(machine.save(tmp_path / "a.stepwatch"))


def test_findings_come_first_and_source_stays_text(browser, run, tmp_path):
    tab = opened(browser, run, tmp_path)
    assert tab.locator("section").first.get_attribute("id") == "findings"
    assert HOSTILE in tab.inner_text("table.source") and tab.locator("img, svg a").count() == 0
    assert tab.locator("#lanes .annotation-arrow-g").count() == 2 and tab.evaluate("window.broken") is None


def test_charts_zoom_have_tooltips_and_follow_the_theme(browser, run, tmp_path):
    tab = opened(browser, run, tmp_path, color_scheme="dark")
    tab.locator("#steps").scroll_into_view_if_needed()
    box = tab.locator("#steps .nsewdrag").bounding_box()
    point = tab.locator("#steps .point").nth(20).bounding_box()
    tab.mouse.move(point["x"] + 2, point["y"] + 2)
    assert "step 21" in tab.locator("#steps .hovertext").text_content()
    tab.mouse.down()
    tab.mouse.move(box["x"] + box["width"] * 0.8, point["y"] + 2, steps=4)
    tab.mouse.up()
    tab.wait_for_function("document.getElementById('steps').layout.xaxis.range[0] > 15")
    assert tab.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(21, 24, 29)"


def test_traces_and_logs_leave_out_what_they_lack(browser, tmp_path):
    (tmp_path / "log").write_text(CSV)
    log = opened(browser, stepwatch.load(tmp_path / "log"), tmp_path).locator("h2").all_inner_texts()
    trace = opened(browser, stepwatch.load(save(tmp_path / "t", made_up())), tmp_path).locator("h2").all_inner_texts()
    assert log == ["Over time", "GPUs"] and "Costliest operators" in trace and "A typical step" in trace


def test_a_million_steps_stay_small_and_keep_their_spike(run):
    run._detail.step_times = np.random.default_rng(0).uniform(0.001, 0.002, 1_000_000)
    run._detail.step_times[654_321] = 7.5
    text = page.render(run)
    assert len(text.encode()) < 10_000_000 and "654322" in text and "7500.0" in text


def test_perfetto_export_has_both_lanes(run):
    events = json.loads(perfetto.render(run))["traceEvents"]
    lanes = {event["args"]["name"]: event["tid"] for event in events if event["name"] == "thread_name"}
    backward = [e["dur"] for e in events if e.get("tid") == lanes["device"] and "backward" in e["name"]]
    assert backward == pytest.approx([20_000] * 40, rel=0.01)
