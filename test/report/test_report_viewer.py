"""The report's viewer, used in a real browser."""

import shutil

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from synthetic_runs import make_box, make_records, write_run, write_true_boxes

from pt3_perception.cli.main import main
from pt3_perception.core.poses import make_yaw_transform
from pt3_perception.core.terrain import FREE, OCCUPIED, OccupancyGrid
from pt3_perception.io.results.scene import Scene

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
NAME = "</script><img src=x onerror=alert(1)> & é"
FIND_COLOR = """color => {
  const canvas = document.getElementById("view");
  const pixels = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data;
  const [red, green, blue] = color.match(/\\d+/g).map(Number);
  let [count, x, y] = [0, 0, 0];
  for (let i = 0; i < pixels.length; i += 4) {
    if (pixels[i] !== red || pixels[i + 1] !== green || pixels[i + 2] !== blue) continue;
    [count, x, y] = [count + 1, x + (i / 4) % canvas.width, y + i / 4 / canvas.width];
  }
  return { count, x: x / count, y: y / count };
}"""
READ_LEGEND = """swatches => Object.fromEntries(
  swatches.map(swatch => [swatch.parentNode.textContent, swatch.style.color]))"""


@pytest.fixture(scope="module")
def report_path(tmp_path_factory):
    """Scan 3 has no pose. The pedestrian is missed from scan 4 on, and scan 1 has a false car."""
    directory, records = tmp_path_factory.mktemp("viewer"), make_records()
    records[4].boxes[1].center = -7.5, 3, 0  # its nearest position
    truth = write_true_boxes(directory / "truth.jsonl", records)
    values = np.full((40, 40), FREE, np.int8)
    values[30:34, 18:22] = OCCUPIED  # 6 m to the left of the sensor
    grid = OccupancyGrid(values, 0.5, make_yaw_transform(0, (-10, -10, 0)))
    sector = np.array([(0, 0, 0), (-9, -9, 0), (0, -12, 0), (0, 0, 0)], float)
    unknown, predicted = make_box(0, -16, "unknown", track=8), make_box(0, 16, NAME, track=9)
    for record in records:
        record.scene = Scene(grid, np.array([(3.0, -6, 0)]), [sector], [unknown], [predicted])
        record.boxes[0] = record.boxes[0].model_copy(update={"score": 0.87, "velocity": (3, 4, 0)})
        record.map_overlap = 0.8
    records[1].boxes.append(make_box(15, -12, track=7))
    records[3].pose, records[3].map_overlap, records[3].state = None, None, "lost"
    records[3].problems = [f"lost: {NAME}"]
    for record in records[4:]:
        del record.boxes[1]
    moving = (np.arange(len(records[0].xyz)) < 20).astype(np.uint8)
    run = write_run(directory / "run", records, point_fields={"moving": moving}, input=NAME)
    with pytest.raises(SystemExit) as exit_info:
        main(["eval", str(run), "--truth", str(truth), "--report", str(directory / "report.html")])
    assert not exit_info.value.code
    return directory / "report.html"


@pytest.fixture(scope="module")
def browser_page():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()


@pytest.fixture
def page(browser_page, report_path):
    """The report, which must raise no error and request nothing but itself."""
    errors, urls = [], set()
    listeners = {
        "pageerror": lambda error: errors.append(error),
        "request": lambda request: urls.add(request.url.partition("#")[0]),
    }
    browser_page.goto("about:blank")
    for event, listener in listeners.items():
        browser_page.on(event, listener)
    browser_page.goto(report_path.as_uri())
    yield wait_until_drawn(browser_page)
    for event, listener in listeners.items():
        browser_page.remove_listener(event, listener)
    assert (errors, urls) == ([], {report_path.as_uri()})


def wait_until_drawn(page):
    page.evaluate("new Promise(requestAnimationFrame)")  # a link's hashchange event is not instant
    page.wait_for_selector("#viewer[aria-busy=false]")
    return page


def read_legend(page, row):
    return wait_until_drawn(page).eval_on_selector_all(f"#legend-{row} .swatch", READ_LEGEND)


def read_selection(page):
    names, values = (
        wait_until_drawn(page).locator(f"#selection {tag}").all_inner_texts()
        for tag in ("dt", "dd")
    )
    return dict(zip(names, values, strict=True))


def read_picture(page):
    return wait_until_drawn(page).evaluate('document.getElementById("view").toDataURL()')


def test_names_stay_text_and_lost_pose_is_a_marked_gap(page):
    assert page.inner_text("h1") == NAME
    page.click("#summary a")
    assert wait_until_drawn(page).inner_text("#caption") == "scan 3, 2 boxes, lost"
    assert all(NAME in page.inner_text(part) for part in ("#summary", "#objects", "#problems"))
    assert not page.locator("img").count()
    figure = page.locator("figure", has_text="off the map")
    assert figure.locator("output").inner_text() == "scan 3: not measured"
    assert figure.locator(".line").get_attribute("d").count("M") == 2
    assert figure.locator(".no-pose").get_attribute("d") == "M0.5000 0H0.6667V1H0.5000Z"
    assert page.locator("#map .gaps").get_attribute("d").count("M") == 1


def test_missed_and_false_objects_are_one_click_away(page):
    rows = page.locator("#differences tbody tr").all_inner_texts()
    assert [row.split("\t")[:3] for row in rows] == [
        ["pedestrian 2", "missed", "2"],
        ["car 7", "false", "1"],
    ]
    for name, outcome, scan in (("car 7", "false", 1), ("pedestrian 2", "missed", 4)):
        page.click(f"#differences a:text('{name}')")
        assert read_selection(page)["is"] == outcome
        assert page.inner_text("#caption").startswith(f"scan {scan},")
        legend = read_legend(page, "boxes")
        assert legend[outcome] != legend["correct"]
        assert page.evaluate(FIND_COLOR, legend[outcome])["count"] > 20


def test_selection_lasts_and_url_restores_the_view(page):
    page.click("#objects button:has-text('car 1')")  # which centers it
    page.keyboard.press("Escape")
    assert not read_selection(page)
    page.click("#view")
    expected = {"class": "car", "id": "1", "is": "correct", "score": "0.87", "speed": "5.0 m/s"}
    assert read_selection(page).items() >= (expected | {"range": "10.0 m"}).items()
    page.keyboard.press("ArrowRight")
    assert read_selection(page).items() >= (expected | {"range": "13.0 m"}).items()
    page.select_option("#color", "motion")
    page.uncheck("#grid")
    picture = read_picture(page)
    page.reload()
    assert read_picture(page) == picture
    assert read_selection(page)["range"] == "13.0 m"
    page.goto(page.url.partition("#")[0] + "#scan=x&color=constructor&view=1_NaN&hide=a&object=b")
    assert wait_until_drawn(page).inner_text("#caption").startswith("scan 0,")


def test_legend_matches_each_color_mode(page):
    modes = page.eval_on_selector_all("#color option", "all => all.map(option => option.value)")
    assert modes == ["class", "terrain", "motion", "confidence", "height"]
    for mode, name, absent_name in (
        ("class", "road", None),
        ("terrain", "obstacle", None),
        ("motion", "moving", None),
        ("confidence", "over 0.875", "0.25 to 0.5"),
    ):
        page.select_option("#color", mode)
        legend = read_legend(page, "points")
        assert ("road" in legend) == (mode == "class")
        assert page.evaluate(FIND_COLOR, legend[name])["count"]
        assert not (absent_name and page.evaluate(FIND_COLOR, legend[absent_name])["count"])


def test_terrain_is_drawn_in_position_and_follows_a_pan(page):
    page.click("#top")  # x is up, and y to the left
    legend = read_legend(page, "grid") | read_legend(page, "other") | read_legend(page, "boxes")
    assert {"blocked sector", "unknown obstacle", "predicted while unseen"} <= legend.keys()
    bounds = page.locator("#view").bounding_box()
    pixels_per_meter, center_x = 1.1 * bounds["height"] / 42, bounds["width"] / 2
    occupied = page.evaluate(FIND_COLOR, legend["occupied"])
    drop = page.evaluate(FIND_COLOR, legend["negative obstacle (a drop)"])
    assert occupied["x"] == pytest.approx(center_x - 6 * pixels_per_meter, abs=2)
    assert drop["x"] == pytest.approx(center_x + 6 * pixels_per_meter, abs=2)
    page.mouse.move(bounds["x"] + 100, bounds["y"] + 100)
    page.mouse.down(button="right")
    page.mouse.move(bounds["x"] + 180, bounds["y"] + 130)
    page.mouse.up(button="right")
    moved = wait_until_drawn(page).evaluate(FIND_COLOR, legend["occupied"])
    assert [moved[axis] - occupied[axis] for axis in "xy"] == pytest.approx([80, 30], abs=2)
