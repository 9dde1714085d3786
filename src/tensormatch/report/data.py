"""A report as strict JSON values."""

import math
from dataclasses import fields, is_dataclass
from typing import Any

from tensormatch.report.entry import Entry, ReportData

FORMAT = 1
"""The JSON format's version. It rises when a field is removed or changes its meaning."""

_ENTRY_FIELDS = [field.name for field in fields(Entry) if field.name != "picture"]


def to_dict(report: ReportData) -> dict[str, Any]:
    rest = {f.name: plain(getattr(report, f.name)) for f in fields(report) if f.name != "entries"}
    entries = [{name: plain(getattr(e, name)) for name in _ENTRY_FIELDS} for e in report.entries]
    return {"format": FORMAT, "ok": report.ok, "entries": entries, **rest}


def plain(value: Any) -> Any:
    """``value`` as JSON values. NaN, infinity, complex numbers and dates become strings."""
    kind = type(value)
    if value is None or kind in (str, int, bool):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return plain(value._asdict()) if hasattr(value, "_asdict") else [plain(v) for v in value]
    if is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in fields(value)}
    return str(value)
