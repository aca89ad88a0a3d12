"""Reads the budgets as the user wrote them."""

from __future__ import annotations

import contextlib
import math
import re
import sys
from numbers import Real
from typing import NamedTuple

from .switches import meaning_of


_SIZE = re.compile(
    r"\s*(\d+\.?\d*(?:e[+-]?\d+)?|\.\d+)\s*(?:([kmgt])(i?)b?|(b|bytes?))?\s*",
    re.IGNORECASE | re.ASCII,
)
# No model trains in less, so a smaller number has surely lost its unit.
_LEAST_BARE_NUMBER = 1 << 20


class Budget(NamedTuple):
    """A size, a share, or with neither "auto"."""

    # Names the setting and its value, for messages.
    text: str
    size: int | None = None
    # Of the device for a whole run, and of the peak with no budget for one graph.
    share: float | None = None


def parse_peak_budget(setting: object) -> Budget:
    """Read activation_peak_memory_budget."""
    amount, has_unit = read_size(setting)
    if math.isnan(amount):
        raise ValueError(
            f"activation_peak_memory_budget is {shown(setting)}, but must be None, a "
            f"number of bytes (8e9), a size ('8GiB', '8 GB', '512mib', '1.5G') or a "
            f"number from 0 to 1, as a share of the peak at activation_memory_budget=1."
        )
    text = f"activation_peak_memory_budget={setting!r}"
    if amount <= 1 and not has_unit:
        return Budget(text, share=amount)
    return Budget(text, size=int(amount))


def parse_run_budget(setting: object, name: str) -> Budget | None:
    """Read the budget for a whole run. name says where it was given."""
    word = setting.strip().lower() if isinstance(setting, str) else None
    if setting is None or word in ("", "none") or _means_off(setting):
        return None
    text = f"The memory budget ({shown(setting)})"
    if word == "auto":
        return Budget(text)
    if percent := re.fullmatch(r"(\d+\.?\d*)\s*%", word or "", re.ASCII):
        if 0 < float(percent[1]) <= 100:
            return Budget(text, share=float(percent[1]) / 100)
    amount, has_unit = read_size(setting)
    if math.isnan(amount) or amount < (1 if has_unit else _LEAST_BARE_NUMBER):
        raise ValueError(
            f"{name} is {shown(setting)}, but must be a size ('24GiB', '24 GB', "
            f"'512mib'), a number of bytes from 2**20 up (24e9), a share of the device "
            f"('90%'), 'auto' or None."
        )
    return Budget(text, size=int(amount))


def parse_host_budget(setting: object) -> Budget:
    """Read the limit on what a run may move to the host. Nothing stands for "auto"."""
    is_zero = read_size(setting)[0] == 0 or str(setting).replace(" ", "") == "0%"
    if is_zero or _means_off(setting):
        return Budget("", size=0)
    return parse_run_budget(setting, "TORCH_MEMORY_HOST_BUDGET") or Budget("")


def _means_off(setting: object) -> bool:
    """A size of nothing, such as '0GB', is more likely a mistake."""
    return isinstance(setting, (str, int)) and meaning_of(setting) is False


def read_size(setting: object) -> tuple[float, bool]:
    """Return its number, which is NaN if it is not valid, and whether it had a unit."""
    amount, unit = math.nan, 0
    if isinstance(setting, Real) and not isinstance(setting, bool):
        with contextlib.suppress(OverflowError):
            amount = float(setting)
    elif isinstance(setting, str) and (match := _SIZE.fullmatch(setting)):
        number, prefix, is_binary, plain_bytes = match.groups()
        amount, unit = float(number), int(bool(plain_bytes))
        if prefix:
            unit = (1024 if is_binary else 1000) ** (1 + "kmgt".index(prefix.lower()))
    if not 0 <= amount * (unit or 1) < math.inf:
        return math.nan, False
    return round(amount * unit) if unit else amount, bool(unit)


def shown(setting: object) -> str:
    """Return repr(setting), which Python refuses for the longest integers."""
    is_huge = isinstance(setting, int) and abs(setting) > sys.float_info.max
    return "inf" if is_huge else repr(setting)
