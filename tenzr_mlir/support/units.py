"""Parses quantities as people type them: 16GiB, 1.5 GB, 25%, 8, true."""

import math
import re
from collections.abc import Mapping
from numbers import Real

from tenzr_mlir.support.errors import TenzrError, quote

_QUANTITY = re.compile(r"\s*(\d[\d_]*\.?\d*(?:e[+-]?\d{1,2})?|\.\d+)\s*(.*?)\s*", re.ASCII | re.I)
_BYTES = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgtp", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_RATES = {"": 1.0} | {
    f"{prefix}{unit}": 1000**power * nbytes
    for power, prefix in enumerate("MGT", start=2)
    for unit, nbytes in (("B/s", 1), ("b/s", 1 / 8), ("bit/s", 1 / 8), ("bps", 1 / 8))
}
_SECONDS = {"": 1, "s": 1, "ms": 1e-3, "us": 1e-6, "\N{MICRO SIGN}s": 1e-6, "ns": 1e-9}


def as_bytes(size: object, what: str) -> int:
    """Returns a number or a text such as "16GiB" in bytes. `what` names it in an error."""
    number = _number(size, _BYTES)
    if number is None:
        raise TenzrError(
            f'{what} is a number of bytes, or a size such as "16GiB" or "80GB"; not {quote(size)}.'
        )
    return int(number)


def as_rate(rate: object, what: str) -> float:
    """Returns a number or a text such as "50GB/s" or "400Gb/s" in bytes a second."""
    number = _number(rate, _RATES, has_case=True)  # only its case tells bits from bytes
    if number is None:
        raise TenzrError(
            f'{what} is in bytes a second, or such as "50GB/s" or "400Gb/s"; not {quote(rate)}.'
        )
    return number


def as_seconds(time: object, what: str) -> float:
    """Returns a number or a text such as "10us" in seconds. `what` names it in an error."""
    number = _number(time, _SECONDS)
    if number is None:
        raise TenzrError(f'{what} is in seconds, or such as "10us"; not {quote(time)}.')
    return number


def memory_limit_of(limit: object, default: int | None) -> int | None:
    """Reads a caller's memory limit. None stands for the default, and "none" for no limit."""
    if isinstance(limit, str) and limit.strip().lower() == "none":
        return None
    return default if limit is None else as_bytes(limit, "The memory limit")


def as_share(share: object, what: str) -> float:
    """Returns a number or a text such as "25%" as a fraction. `what` names it in an error."""
    number = _number(share, {"": 1, "%": 0.01})
    if number is None or number > 1:
        raise TenzrError(f'{what} is from 0 to 1, or such as "25%"; not {quote(share)}.')
    return number


def as_ratio(ratio: object, what: str) -> float:
    """Returns a number or a text such as "1.1x" that is at least 1. `what` names it in an error."""
    number = _number(ratio, {"": 1, "x": 1})
    if number is None or number < 1:
        raise TenzrError(f"{what} is a ratio of 1 or more, such as 1.1; not {quote(ratio)}.")
    return number


def parse_count(text: str) -> int:
    """Parses an integer that is 0 or more, and short enough to fit in 64 bits."""
    if not (text.isascii() and text.isdecimal() and len(text) < 19):
        raise TenzrError(f"Expected a number, 0 or more, not {quote(text)}.")
    return int(text)


def parse_flag(text: str) -> bool:
    """Parses a boolean option. A flag with no value is true."""
    if text.lower() not in ("", "true", "false", "1", "0"):
        raise TenzrError(f"Expected true or false, not {quote(text)}.")
    return text.lower() not in ("false", "0")


def _number(given: object, units: Mapping[str, float], has_case: bool = False) -> float | None:
    """Returns the quantity times its unit, or None unless that is finite and 0 or more."""
    if isinstance(given, str) and (found := _QUANTITY.fullmatch(given)):
        unit = found[2] if has_case else found[2].lower()
        given = float(found[1].replace("_", "")) * units.get(unit, math.nan)
    if isinstance(given, bool) or not isinstance(given, Real):
        return None
    try:
        return number if 0 <= (number := float(given)) < math.inf else None
    except OverflowError:
        return None
