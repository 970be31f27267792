from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..errors import ForecastError, listed


@contextmanager
def naming_file(path: Path) -> Iterator[None]:
    """Makes whatever goes wrong in reading a file one line that starts with its name."""
    try:
        yield
    except UnicodeError as error:
        raise ForecastError(
            f"{path}: it is not a table, or its text is not UTF-8 or the given encoding; "
            "for a table, pass --encoding, as in cp1252 or utf-16"
        ) from error
    except (ModuleNotFoundError, MemoryError):
        raise
    except Exception as error:  # each format's library has its own errors for a damaged file
        cause = " ".join((getattr(error, "strerror", None) or str(error)).split())
        if not isinstance(error, ForecastError | FileNotFoundError | PermissionError):
            cause = f"it cannot be read ({cause})"
        raise ForecastError(f"{path}: {cause}") from error


def choose(found: Sequence[str], wanted: str | None, kind: str, option: str) -> str:
    """The one sheet, array or table that a file has, or the one that was asked for."""
    if wanted in found or (wanted is None and len(found) == 1):
        return found[0] if wanted is None else wanted
    if not found:
        raise ForecastError(f"it has no {kind}")
    names = listed(list(map(repr, found)))
    raise ForecastError(f"it has the {kind} {names}; name one with {option}")
