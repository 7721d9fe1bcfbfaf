"""A driver that gives the answers which a real one gave (fixtures/graphs/record_driver.py)."""

import json
from functools import cache, partial
from types import SimpleNamespace

from identity.cuda import driver, graphs
from tests.support import REPO


def question(name, arguments):
    def spelled(value):
        return list(map(spelled, value)) if isinstance(value, list) else int(value)

    return f"{name}{spelled(list(arguments))}"


@cache
def _document():
    return json.loads((REPO / "fixtures/graphs/driver.json").read_text())


def _decoded(value):
    match value:
        case {"enum": kind, "name": name}:
            return getattr(getattr(driver.api(), kind), name)
        case {"bytes": digits}:
            return bytes.fromhex(digits)
        case {"fields": fields}:
            return SimpleNamespace(**{name: _decoded(item) for name, item in fields.items()})
        case list():
            return list(map(_decoded, value))
    return value


class RecordedDriver:
    """Answers as for the capture "whole", until `play` lays another scenario over that."""

    def __init__(self, monkeypatch):
        self.stream, self.a, self.b = (_document()[name] for name in ("stream", "a", "b"))
        self.calls = []
        self._answers = {}
        self.play("whole")
        self.play("destroyed")
        names = {q.partition("[")[0] for each in _document()["answers"].values() for q in each}
        for name in names:
            owner = graphs if name == "string_at" else driver.api()
            monkeypatch.setattr(owner, name, partial(self._answer, name))

    def play(self, scenario):
        self._answers |= _document()["answers"][scenario]

    def _answer(self, name, *arguments):
        self.calls.append(name)
        return _decoded(self._answers[question(name, arguments)])
