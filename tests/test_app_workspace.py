"""The web UI's jobs, data files and list fields, without a browser."""

import warnings
from pathlib import Path

import pandas as pd
import pytest
import torch

from stkernels.forecast import Forecaster, ForecastError
from stkernels.forecast.app.jobs import TrainingJob
from stkernels.forecast.app.list_fields import split_list_field
from stkernels.forecast.app.workspace import Workspace
from stkernels.forecast.synthetic import synthetic_traffic

SERIES = synthetic_traffic(sensors=3, days=2)
TABLE = pd.DataFrame(SERIES.values, SERIES.times, SERIES.names)
TRAINING_ROWS = 400
SETTINGS = {"model": "agcrn", "history": 4, "horizon": 3, "epochs": 2}


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    (tmp_path / "project/data").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project")
    return Workspace(Path("runs"), "cpu")


def wait_for_job(workspace, expected_state):
    workspace._worker.submit(lambda: None).result()
    assert (workspace.job.state, workspace.job.error) == (expected_state, "")


def call_after_first_epoch(monkeypatch, action):
    record_progress = TrainingJob._record_progress
    pending = [action]

    def record_and_call(job, *arguments):
        if job.epochs and pending:
            pending.pop()()
        record_progress(job, *arguments)

    monkeypatch.setattr(TrainingJob, "_record_progress", record_and_call)


@pytest.mark.parametrize("change", ["file grows", "directory is renamed"])
@pytest.mark.parametrize("is_uploaded", [False, True])
def test_run_stays_usable_after_a_change_during_training(
    workspace, monkeypatch, tmp_path, change, is_uploaded
):
    file = workspace.data_files.create_upload_path("a.csv") if is_uploaded else Path("data/a.csv")
    TABLE[:TRAINING_ROWS].to_csv(file)
    (2 * TABLE).to_csv("a.csv")  # another file with the same name
    expected = Forecaster(**SETTINGS).fit(file)

    def apply_change():
        if change == "file grows":
            TABLE.to_csv(file)
        else:
            (tmp_path / "project").rename(tmp_path / "renamed")
        workspace.stop_training()

    call_after_first_epoch(monkeypatch, apply_change)
    workspace.start_training(str(file), SETTINGS)
    wait_for_job(workspace, "stopped")
    assert Path("runs/a-agcrn-1/metrics.json").exists()

    restarted = Workspace(Path("runs"), "cpu")
    assert restarted.summarize_run("a-agcrn-1") == (1, 2, False, str(file))
    restarted.resume_training("a-agcrn-1")
    wait_for_job(restarted, "finished")
    assert restarted.summarize_run("a-agcrn-1").is_finished
    assert len(restarted.load_report("a-agcrn-1").series.values) == TRAINING_ROWS
    forecast = restarted.compute_forecast("a-agcrn-1", str(file), {})
    pd.testing.assert_frame_equal(forecast.predictions, expected.predict(file))
    assert forecast.observations.index[-1] == forecast.predictions.index[0] - pd.Timedelta("5min")


def test_run_forecasts_without_its_training_file(workspace):
    TABLE[:TRAINING_ROWS].to_csv("old.csv")
    forecaster = Forecaster(**SETTINGS).fit("old.csv", "runs/run")
    Path("old.csv").unlink()
    table = TABLE.copy()
    table.iloc[-1, 0] = -1
    table.to_csv("new.csv")
    assert workspace.summarize_run("run").training_file is None
    forecast = workspace.compute_forecast("run", "new.csv", {"missing": ["-1"]})
    pd.testing.assert_frame_equal(forecast.predictions, forecaster.predict("new.csv", missing=-1))


def test_job_collects_each_warning_once(tmp_path):
    class WarningModel(torch.nn.Linear):
        def forward(self, x):
            warnings.warn("from the model", stacklevel=1)
            return super().forward(x)

    job = TrainingJob(tmp_path / "run")
    job.execute(Forecaster(WarningModel(1, 1), 3, 3, epochs=1), lambda: TABLE, {})
    assert (job.state, job.error) == ("finished", "")
    assert job.warnings.count("Warning: from the model") == 1


@pytest.mark.parametrize(
    ("option_name", "text", "expected"),
    [
        ("missing", "0, -1", ["0", "-1"]),
        ("missing", "0,-1", ["0", "-1"]),
        ("missing", " 0 -1.5;n/a, #N/A,", ["0", "-1.5", "n/a", "#N/A"]),
        ("missing", '"no data", 0', ["no data", "0"]),
        ("target", 'Main St, "Zürich, centre",O\'Hare', ["Main St", "Zürich, centre", "O'Hare"]),
        ("drop", "1,2", ["1", "2"]),
    ],
)
def test_split_list_field(option_name, text, expected):
    assert split_list_field(option_name, text) == expected


@pytest.mark.parametrize(("text", "message"), [("-9,5", "ambiguous"), ('"a', "unclosed quote")])
def test_ambiguous_list_field_is_refused(text, message):
    with pytest.raises(ForecastError, match=message):
        split_list_field("missing", text)
