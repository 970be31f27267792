"""Converts exceptions and warnings to text for the page."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .. import summaries
from ..errors import ForecastError, memory_advice


def format_error(error: BaseException) -> str:
    if isinstance(error, ForecastError | OSError | ModuleNotFoundError):
        return str(error)
    if advice := memory_advice(error):
        return advice
    logging.getLogger(__name__).error("Unexpected error", exc_info=error)
    return f"stkernels failed ({error!r}); its terminal has the traceback"


@contextmanager
def collect_warnings(messages: list[str]) -> Iterator[None]:
    """Append each distinct warning to `messages` as it is issued.

    Warning filters are process-wide, so only the workspace's worker thread may use this.
    """

    def append_message(message: Warning | str, *arguments: Any, **keywords: Any) -> None:
        if (text := f"Warning: {message}") not in messages:
            messages.append(text)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", summaries.SAID)
        warnings.showwarning = append_message
        yield
