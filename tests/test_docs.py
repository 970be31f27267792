import re
import runpy
import sys
from pathlib import Path

import pytest

from benchmarks import manual

ROOT = Path(__file__).parent.parent
EXAMPLES = [
    pytest.param(code, id=page.name)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for code in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
]


def check_example(code, capsys):
    """Run `code`. It must call stkernels, and `accelerate` must patch every layer that it finds."""
    namespace, called_functions = {}, []

    def record_library_call(frame, event, _):
        is_library = frame.f_globals.get("__name__", "").startswith("stkernels")
        is_call = event == "call" and frame.f_code.co_name != "__getattr__"  # not a lazy import
        if is_library and is_call and frame.f_back.f_globals is namespace:
            called_functions.append(frame.f_code.co_name)
            sys.setprofile(None)

    sys.setprofile(record_library_call)
    try:
        exec(code, namespace)
    finally:
        sys.setprofile(None)
    assert called_functions, "the example calls nothing in stkernels"
    assert not re.search("stkernels: (left|found no layer)", capsys.readouterr().out), "not patched"


@pytest.mark.parametrize("code", EXAMPLES)
def test_the_example_runs(code, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    check_example(code, capsys)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("from stkernels import accelerate\ndef main(): accelerate(None)", "calls nothing"),
        ("import stkernels, torch\nstkernels.accelerate(torch.nn.ReLU())", "not patched"),
    ],
)
def test_example_without_effect_fails(code, message, capsys):
    with pytest.raises(AssertionError, match=message):
        check_example(code, capsys)


def test_readme_has_an_example():
    assert "README.md" in [example.id for example in EXAMPLES]


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_the_script_runs(script, tmp_path, monkeypatch, capsys):
    for package in re.findall(
        r"^\w+ (torch_geometric|pytorch_lightning)", script.read_text("utf-8"), re.M
    ):
        pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script))
    output = capsys.readouterr().out
    assert ("stkernels: accelerated" in output) == script.name.startswith("accelerate")
    assert "stkernels: left" not in output


@pytest.mark.parametrize("page", ["performance.md", "accuracy.md", "gpu.md"])
def test_the_tables_are_those_of_the_saved_results(page):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    assert "<!-- results: " in text
    assert manual.filled(text) == text
