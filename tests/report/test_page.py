import os
import shutil
from pathlib import Path

import laspy
import pytest
from samples import QUICK, write_label_table

import pointprime as pp
from pointprime.datasets.asprs import ASPRS_SCHEME
from pointprime.datasets.simulated.room import write_rooms
from pointprime.io.label_table import read_label_table

BROWSER_NAMES = ["chromium", "chromium-browser", "google-chrome"]
CHROMIUM = next(filter(None, map(shutil.which, BROWSER_NAMES)), None)
BROWSER_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--enable-unsafe-swiftshader",
]
NAME = '</script><img src=x onerror="alert(1)"><b>R&D</b>'


def open_report(browser, path):
    """Open a report and click every button. Return the page, and a screenshot of each view."""
    page = browser.new_page()
    url = Path(path).as_uri()
    errors = []
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("dialog", lambda dialog: errors.append(dialog))
    page.on("request", lambda request: request.url != url and errors.append(request.url))
    page.goto(url)
    screenshots = {}
    for button in page.locator("button[data-view]").all():
        button.click()
        screenshots[button.inner_text()] = page.locator("#viewer").screenshot()
    assert not errors
    assert page.locator(".chart").count() == page.locator(".chart .plot-container").count() > 0
    assert not page.locator("img, .no-webgl").count()
    return page, screenshots


@pytest.fixture(scope="module")
def chromium():
    if not CHROMIUM:
        stop_test = pytest.fail if os.environ.get("POINTPRIME_CI") else pytest.skip
        stop_test("Chromium is not on the path")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=BROWSER_FLAGS)


@pytest.fixture
def browser(chromium):
    """A context whose pages are closed after the test, so that they do not slow the next one."""
    with chromium.new_context() as context:
        yield context


def test_a_comparison_and_its_runs_show_names_as_text(browser, tiles, tmp_path):
    labelled = shutil.copy(tiles / "tile0.laz", tmp_path / "<i>a.laz")
    val = shutil.copy(tiles / "tile1.laz", tmp_path / "<i>b.laz")
    options = QUICK | {"names": {2: NAME}}
    pp.compare(
        labelled=labelled, val=val, out=tmp_path / "<u>", methods=["volumes"], seeds=1, **options
    )
    for report in ("report.html", "runs/scratch-100pct-length1-seed0/report.html"):
        page, screenshots = open_report(browser, tmp_path / "<u>" / report)
        assert list(screenshots) == ["Prediction", "Truth", "Errors", "Features"]
        assert len(set(screenshots.values())) == 4
        assert NAME in page.locator("td").all_inner_texts()
        assert NAME in page.locator(".ytick").all_text_contents()
        assert "<i>b.laz" in page.inner_text("body")

    before = page.locator("#viewer").screenshot()
    page.locator("#viewer").hover()
    page.mouse.down()
    page.mouse.move(300, 300, steps=3)
    page.mouse.up()
    assert page.locator("#viewer").screenshot() != before


def test_detection_shows_its_curves_and_boxes(browser, tmp_path):
    train, val = write_rooms(tmp_path / "rooms", range(2), rays=700)
    pp.finetune(train, tmp_path / "run", task="detect", val=val, steps=1, crops=1)
    page, screenshots = open_report(browser, tmp_path / "run" / "report.html")
    assert screenshots["Truth"] != screenshots["Prediction"]
    assert "Precision and recall" in page.inner_text("body")


def test_a_probe_maps_the_features_and_changes_no_weight(browser, pretrained, tiles, tmp_path):
    result = pp.pretrain(tiles, tmp_path, probe=tiles / "tile0.laz", **QUICK)
    assert pp.load_model(tmp_path).sha256 == pp.load_model(pretrained).sha256
    assert 0 < result["last"]["probe_accuracy"] <= 100
    titles = (
        open_report(browser, tmp_path / "report.html")[0].locator(".gtitle").all_text_contents()
    )
    stages = [title.partition(":")[0] for title in titles[:4]]
    assert stages == ["Random weights", "Step 1", "Step 2", "Step 3"]


def test_tensorboard_gets_every_record(tiles, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    last = pp.finetune(tiles, tmp_path, tensorboard=True, **QUICK)["last"]
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [event.step for event in events] == [1, 2, 3]
    assert events[-1].value == pytest.approx(last["loss"])
    (tmp_path / "tensorboard" / "events.out.tfevents.mine").write_text("mine")
    pp.finetune(tiles, tmp_path, overwrite=True, **QUICK)
    assert [path.read_text() for path in (tmp_path / "tensorboard").iterdir()] == ["mine"]


def test_the_error_report_names_every_class_and_file(browser, trained, tiles, tmp_path):
    reference = tmp_path / "<i>checked" / "tile0.laz"
    reference.parent.mkdir()
    shutil.copy(tiles / "tile0.laz", reference)
    pp.predict(trained, reference, tmp_path / "out")
    scores = pp.score(tmp_path / "out", reference, out=tmp_path / "qa", names={2: NAME})
    page, _ = open_report(browser, scores["report"])
    names = [entry["name"] for entry in scores["classes"]]
    matrix = page.locator(".chart").first
    assert matrix.locator(".xtick text").all_text_contents() == names
    assert sorted(matrix.locator(".ytick text").all_text_contents()) == sorted(names)
    cells = matrix.locator(".hm image").bounding_box()
    assert cells["width"] == pytest.approx(cells["height"], abs=2)
    assert page.locator(".chart").count() == 4
    assert page.locator("#files td").first.inner_text() == str(reference)
    assert page.locator(".key", has_text="building").locator("span").get_attribute("style") == (
        f"color: {ASPRS_SCHEME.colours[6]}"
    )


def test_points_are_labelled_by_keys_and_saved(browser, airborne_tiles, tmp_path):
    tile = Path(shutil.copy(airborne_tiles / "tile0.laz", tmp_path / "<b>.laz"))
    las = laspy.read(tile)
    earlier = write_label_table(tmp_path / "earlier.csv", [(*las.xyz[0], 2), (*las.xyz[1], 6)])
    out = tmp_path / "labels.csv"
    result = pp.suggest("airborne", tile, out, count=5, labels=earlier, names={64: NAME})
    page = browser.new_page()
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: request.url.startswith("file:") or errors.append(request))
    page.goto(Path(result["page"]).as_uri())
    assert page.inner_text("#details").startswith("<b>.laz, about ")
    assert NAME in page.locator("#classes span").all_inner_texts()
    views = [canvas.screenshot() for canvas in page.locator("canvas").all()]
    for key in ["2", "5", "Backspace", "6", "ArrowRight"]:
        page.keyboard.press(key)
    assert len({*views, *(canvas.screenshot() for canvas in page.locator("canvas").all())}) == 6
    page.fill("#new-class input", "hedge, clipped")
    page.keyboard.press("Enter")
    page.keyboard.press(page.locator("#classes kbd").last.inner_text())
    page.keyboard.press("1")
    page.reload()
    assert page.inner_text("#status") == "4 labelled"
    page.keyboard.press("Control+z")
    with page.expect_download() as download:
        page.click("#save")
    assert download.value.suggested_filename == "labels.csv"
    download.value.save_as(out)
    labels = read_label_table(out)
    assert [label.class_text for label in labels] == ["2", "6", "2", "6", "hedge, clipped"]
    assert labels[-1].position == pytest.approx(las.xyz[result["points"][3]["index"]], abs=1e-6)
    assert not errors
