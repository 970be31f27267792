import re
from collections.abc import Sequence
from importlib.util import find_spec


class ForecastError(ValueError):
    """A fault in the user's data, options or run. Its message is one line that names the cause."""


class DirectoryUnavailableError(ForecastError):
    """An output directory is read-only, is locked, or now holds another model."""


def listed(names: Sequence[str], most: int = 20) -> str:
    return ", ".join(names[:most]) + ", ..." * (len(names) > most)


def memory_advice(error: BaseException) -> str | None:
    """Torch's allocator on a CPU raises a plain RuntimeError."""
    if isinstance(error, MemoryError) or re.search("out of memory|can't allocate", str(error)):
        return "there is not enough memory; lower --batch-size, --history or the model's size"
    return None


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    if missing := [name for name in modules if not find_spec(name)]:
        raise ModuleNotFoundError(
            f"{purpose} needs {', '.join(missing)}; "
            f'in the stkernels folder, run: pip install ".[{extra}]"',
            name=missing[0],
        )
