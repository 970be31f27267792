"""The web UI, in headless Chromium."""

import shutil

import pandas as pd
import pytest
import torch

from stkernels.forecast import Forecaster
from stkernels.forecast.report import Report
from stkernels.forecast.synthetic import synthetic_traffic

from .app_server import start_server

pytest.importorskip("nicegui")
playwright_api = pytest.importorskip("playwright.sync_api")
expect = playwright_api.expect
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on PATH")
NAMES = ["=1+1", "<b>bold</b>", "<img src=x onerror=document.title=1>"]
TIMEOUT_MS = 180_000
SMALL_RUN = {"History": 4, "Horizon": 3, "Epochs": 1}


def make_table(days=2):
    series = synthetic_traffic(sensors=3, days=days)
    return pd.DataFrame(series.values, series.times, NAMES)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with start_server(tmp_path_factory.mktemp("app") / "project", "--no-browser") as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=TIMEOUT_MS)
    with playwright_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(server, browser):
    requests, errors = [], []
    with browser.new_context(viewport={"width": 1400, "height": 800}) as context:
        page = context.new_page()
        page.set_default_timeout(TIMEOUT_MS)
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("response", lambda r: r.status >= 400 and errors.append((r.status, r.url)))
        open_page(page, server.url)
        yield page
        assert page.title() == "stkernels"
        assert context.cookies() == []
    local_prefixes = (f"http://127.0.0.1:{server.port}/", "data:", "blob:")
    assert [url for url in requests if not url.startswith(local_prefixes)] == []
    assert errors == []


def open_page(page, url):
    page.goto(url)
    page.wait_for_function("() => window.did_handshake")


def get_button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def get_select(page, label):
    return page.locator(".q-select", has=page.get_by_text(label, exact=True))


def expect_selection(page, label, option):
    value = get_select(page, label).locator(".q-field__native > span")
    expect(value).to_have_text(option)


def choose_option(page, label, option):
    get_select(page, label).click()
    page.get_by_role("option", name=option, exact=True).click()
    expect(page.get_by_role("listbox")).to_be_hidden()


def fill_fields(page, values):
    for label, value in values.items():
        page.get_by_label(label, exact=True).fill(str(value))


def download_forecast(page):
    with page.expect_download() as download:
        get_button(page, "Download the forecast").click()
    return pd.read_csv(download.value.path(), index_col="time", parse_dates=True)


def store_run(server, name, table):
    """Train on `name`.csv in this process, as the command line would."""
    table.to_csv(file := server.directory / f"{name}.csv")
    run_directory = server.directory / "runs" / name
    forecaster = Forecaster("agcrn", 4, 3, epochs=1, model_options={"hidden_dim": 4})
    forecaster.fit(file, run_directory)
    Report(forecaster, forecaster.fitted.read_own_data({})).write(run_directory)
    return forecaster, file


def test_upload_train_stop_resume_and_download(page, server, tmp_path):
    table = make_table(days=4)
    table.iloc[5:9, 0], table.iloc[20:24, 1] = -9999, 0
    table.to_csv(file := tmp_path / "my data.csv", sep=";")
    page.locator("input[type=file]").set_input_files(file)
    expect_selection(page, "Data", "my data.csv (uploaded)")
    fill_fields(page, {"History": 4, "Horizon": 3, "Learning rate": "fast", "Epochs": 12})
    get_button(page, "Start").click()
    expect(page.get_by_role("alert")).to_contain_text("--learning-rate must be")
    fill_fields(page, {"Learning rate": 0.01})
    get_button(page, "Start").click()
    expect(page.get_by_role("alert")).to_contain_text("--missing -9999")
    page.get_by_text("Columns and missing values").click()
    fill_fields(page, {"--missing": "0, -9999"})
    get_button(page, "Start").click()

    expect(page.locator(".nicegui-echart").get_by_text("validation")).to_be_visible()
    get_button(page, "Stop").click()
    expect(page.get_by_text("Stopped; the best model so far is kept")).to_be_visible()
    run_directory = server.directory / "runs" / "my-data-agcrn-1"
    stopped = Forecaster.load(run_directory)
    assert stopped.options.missing == (0, -9999)
    epoch_count = len(stopped.fitted.state.epochs)
    expect(page.get_by_text(f"Incomplete: {epoch_count} of 12 epochs")).to_be_visible()
    page.screenshot(path=tmp_path / "stopped.png", full_page=True)
    open_page(page, server.url)
    get_button(page, "Resume").click()
    expect(page.get_by_text("Finished", exact=True)).to_be_visible()
    expect(page.get_by_text("Complete: ")).to_be_visible()
    expected = Forecaster("agcrn", 4, 3, epochs=12, learning_rate=0.01, missing=[0, -9999]).fit(
        file
    )
    resumed = Forecaster.load(run_directory).fitted.state
    torch.testing.assert_close(resumed.last, expected.fitted.state.last, rtol=0, atol=0)

    forecast = download_forecast(page)
    assert list(forecast.columns) == ["'=1+1", *NAMES[1:]]
    assert forecast.index[0] == pd.Timestamp("2024-01-05")
    assert forecast.to_numpy() == pytest.approx(expected.predict(file).to_numpy())
    for tab in ("Forecast", "Last test window"):
        page.get_by_role("tab", name=tab, exact=True).click()
        plot = page.locator(".q-tab-panel img:visible").first
        all_variables = plot.get_attribute("src")
        choose_option(page, "Variable", NAMES[1])
        expect(plot).not_to_have_attribute("src", all_variables)
        page.screenshot(path=tmp_path / f"{tab}.png", full_page=True)
    page.get_by_role("tab", name="By variable").click()
    for name in NAMES:
        expect(page.get_by_role("cell", name=name, exact=True)).to_be_visible()


def test_demo_data_with_a_graph_threshold_and_edited_fields(page, server):
    fill_fields(page, {"History": 6, "Epochs": 1})
    choose_option(page, "Model", "gat-transformer")
    expect(page.get_by_label("Horizon", exact=True)).to_have_value("24")
    expect(page.get_by_label("History", exact=True)).to_have_value("6")
    choose_option(page, "Graph", "identity")
    choose_option(page, "Model", "pyramid")
    expect(page.get_by_label("Horizon", exact=True)).to_have_value("12")
    expect_selection(page, "Graph", "identity")
    choose_option(page, "Model", "gat-transformer")
    expect(page.get_by_label("Horizon", exact=True)).to_have_value("24")
    choose_option(page, "Graph", "correlation")
    fill_fields(page, {"Horizon": 2, "Graph threshold": 0.9})
    get_button(page, "Start").click()
    expect(page.get_by_text("The graph (correlation) has")).to_be_visible()
    expect(page.get_by_text("Finished", exact=True)).to_be_visible()
    page.get_by_role("tab", name="Graph").click()
    expect(page.locator(".q-tab-panel .q-img__image--loaded")).to_be_visible()
    options = Forecaster.load(server.directory / "runs/demo-traffic-gat-transformer-1").options
    assert (options.threshold, options.history, options.epochs) == (0.9, 6, 1)


def test_forecast_uses_the_selected_file(page, server, tmp_path):
    newer = make_table(days=3)
    forecaster, _ = store_run(server, "daily", newer[:576])
    newer.iloc[-4:, 2] = float("nan")
    newer.to_csv(file := server.directory / "<i>newer.csv")
    newer.iloc[:, :2].to_csv(server.directory / "two columns.csv")
    open_page(page, server.url)
    choose_option(page, "Run", "daily")
    expect(page.get_by_text("Forecast from daily.csv: 2024-01-03 00:00:00 to")).to_be_visible()
    plot = page.locator(".q-tab-panel img:visible").first
    old_plot = plot.get_attribute("src")

    choose_option(page, "Data", file.name)
    expect(page.get_by_text("Forecast from <i>newer.csv: 2024-01-04 00:00:00 to")).to_be_visible()
    expect(page.get_by_text("Warning: the last 4 rows")).to_contain_text(NAMES[2])
    expect(plot).not_to_have_attribute("src", old_plot)
    page.screenshot(path=tmp_path / "forecast.png", full_page=True)
    make_table(days=4).to_csv(file)  # the download must read the file again
    forecast, expected = download_forecast(page), forecaster.predict(file)
    assert forecast.index[0] == pd.Timestamp("2024-01-05")
    assert forecast.to_numpy() == pytest.approx(expected.to_numpy())

    choose_option(page, "Data", "two columns.csv")
    expect(page.get_by_text("There is no forecast from two columns.csv")).to_be_visible()
    expect(plot).to_be_hidden()
    get_button(page, "Download the forecast").click()
    expect(page.get_by_role("alert")).to_contain_text(NAMES[2])


def test_selection_stays_on_the_run_of_the_last_job(page, server, tmp_path):
    _, file = store_run(server, "older", make_table())
    (metrics_file := server.directory / "runs/older/metrics.json").unlink()
    store_run(server, "newest", make_table())
    (2 * make_table()).to_csv(file)
    open_page(page, server.url)
    choose_option(page, "Run", "older")
    get_button(page, "Resume").click()
    expect(page.get_by_role("alert")).to_contain_text("have changed since training")
    expect_selection(page, "Run", "older")

    make_table().to_csv(file)
    get_button(page, "Resume").click()
    expect(page.get_by_text("Finished", exact=True)).to_be_visible()
    expect(page.get_by_role("cell", name="test, last value")).to_be_visible()
    expect_selection(page, "Run", "older")
    assert metrics_file.exists()

    page.get_by_text("More on training").click()
    fill_fields(page, {"History": 10**6, "--seed": 1})
    get_button(page, "Start").click()
    expect(page.get_by_text("Failed", exact=True)).to_be_visible()
    assert page.evaluate("window.scrollY") > 500
    expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
    page.screenshot(path=tmp_path / "failed.png")
    expect(get_select(page, "Run")).not_to_contain_text("newest")
    expect(get_button(page, "Download the forecast")).to_be_hidden()


def test_start_never_uses_the_previous_file_during_or_after_an_upload(page, server, tmp_path):
    make_table().to_csv(file := tmp_path / "slow.csv")
    held_requests = []
    page.route("**/upload/*", lambda route: held_requests.append(route))

    def begin_upload():
        with page.expect_request("**/upload/*"):
            page.locator("input[type=file]").set_input_files(file)
        expect(get_button(page, "Start")).to_be_disabled()
        return held_requests.pop()

    begin_upload().abort()
    expect(page.get_by_role("alert")).to_contain_text("the upload failed")
    get_button(page, "Start").click()
    expect(page.get_by_role("alert")).to_contain_text("no file is selected")

    begin_upload().continue_()
    fill_fields(page, SMALL_RUN)
    get_button(page, "Start").click()
    expect_selection(page, "Run", "slow-agcrn-1")


def test_redirect_file_opens_the_page(page, server):
    from stkernels.forecast.app.access import create_redirect_file

    other_page = page.context.new_page()
    with create_redirect_file(server.url) as path:
        other_page.goto(path.as_uri())
        expect(get_button(other_page, "Start")).to_be_visible()
