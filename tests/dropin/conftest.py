import pytest

from stkernels.ops._fused_op import FusedOp


@pytest.fixture
def fused_calls(monkeypatch, request):
    """The names of the ops whose kernels have run. The backend is forced, so size is irrelevant."""
    request.getfixturevalue("backend" if "backend" in request.fixturenames else "cpp")
    names, run_forward = [], FusedOp._run_forward
    monkeypatch.setattr(
        FusedOp, "_run_forward", lambda op, *args: names.append(op.name) or run_forward(op, *args)
    )
    return names
