"""Parses Kubernetes' resource quantities, such as 500m and 16Gi."""

import re
from fractions import Fraction

_UNITS: dict[str, int | Fraction] = {
    "": 1,
    **{unit: Fraction(1, 1000**power) for power, unit in enumerate("mun", start=1)},
    **{unit: 1000**power for power, unit in enumerate("kMGTPE", start=1)},
    **{f"{unit}i": 1024**power for power, unit in enumerate("KMGTPE", start=1)},
}
_QUANTITY = re.compile(r"([+-]?(?:\d{1,40}\.?\d{0,40}|\.\d{1,40}))(?:([eE][+-]?\d{1,3})|(\D{0,2}))", re.ASCII)


def parse_quantity(value: object) -> Fraction | None:
    """Returns the exact amount, or None if Kubernetes would not take the value."""
    if isinstance(value, int) and value.bit_length() > 64:  # Python refuses to print the largest
        return None
    if (match := _QUANTITY.fullmatch(str(value).strip())) is None or (unit := match[3] or "") not in _UNITS:
        return None
    return Fraction(match[1] + (match[2] or "")) * _UNITS[unit]
