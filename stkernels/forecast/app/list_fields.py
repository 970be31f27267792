"""Splits the text of a form field that takes several values."""

import re
import shlex

from ..errors import ForecastError
from ..options import flag


def split_list_field(option_name: str, text: str) -> list[str]:
    """Split at commas, and for `missing` also at semicolons and spaces, except in double quotes."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.quotes, lexer.escape, lexer.commenters = True, '"', "", ""
    lexer.whitespace = ",; \t" if option_name == "missing" else ","
    try:
        values = [value.strip() for value in lexer if value.strip()]
    except ValueError as error:
        raise ForecastError(f"{flag(option_name)} has an unclosed quote: {text}") from error
    if option_name == "missing" and (match := re.search(r"(\d+),(\d+)", text)):
        raise ForecastError(
            f"{match[0]} in --missing is ambiguous; write {match[1]}.{match[2]} for one number, "
            f"or {match[1]}, {match[2]} for two"
        )
    return values
