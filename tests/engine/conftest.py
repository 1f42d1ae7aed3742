import pytest

from tests.cli.program import no_report, streets  # noqa: F401
from tests.engine.tiny import without_pauses


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    without_pauses(monkeypatch.setattr)
