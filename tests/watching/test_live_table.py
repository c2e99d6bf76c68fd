import io
from types import SimpleNamespace

import pytest
from rich.console import Console

from csi2q_jax.cli import live_table


@pytest.mark.parametrize(("refresh_seconds", "expected_count"), [(0, 240), (0.5, 6)])
def test_slow_table_is_refreshed_less_often(monkeypatch, refresh_seconds, expected_count):
    clock, tables = SimpleNamespace(now=0), []

    def update_live(table, refresh):
        clock.now += refresh_seconds
        tables.append(table)

    monkeypatch.setattr(live_table, "time", SimpleNamespace(monotonic=lambda: clock.now))
    display = live_table.Display(Console(file=io.StringIO()), SimpleNamespace(update=update_live))
    while clock.now < 60:
        display.update_table(SimpleNamespace(get_verdicts=list, frame_count=0))
        clock.now += 0.125
    assert len(tables) == expected_count
