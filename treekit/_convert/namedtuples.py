"""The namedtuple classes that stand for records: one for each name and list of fields."""

from __future__ import annotations

import collections
import keyword
import threading
import weakref
from typing import Any

# Weak, so that a class lasts exactly as long as something can tell it from a new one.
_classes: weakref.WeakValueDictionary[Any, type] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def record_class(name: str, fields: tuple[Any, ...]) -> Any:
    """The class, or None if a namedtuple can't have these fields."""
    cls = _classes.get((name, fields))
    if cls is not None or not all(map(_is_field_name, fields)):
        return cls
    made: Any = collections.namedtuple("Record", fields)  # type: ignore[misc]
    if made._fields != fields:
        return None
    made.__name__ = made.__qualname__ = name
    made.__reduce__ = _reduce  # type: ignore[method-assign, assignment]
    with _lock:
        return _classes.setdefault((name, fields), made)


def _is_field_name(key: Any) -> bool:
    return (
        isinstance(key, str) and key.isidentifier() and not keyword.iskeyword(key) and key[0] != "_"
    )


def _reduce(record: Any) -> Any:
    return make_record, (type(record).__name__, record._fields, tuple(record))


def make_record(name: str, fields: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    """Users' pickles name this function, so it must stay here."""
    return record_class(name, fields)(*values)
