"""Progress bars on a terminal. They appear only for work that takes a while, and leave nothing behind."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from lidc_agent.cli.output import plain, tell
from lidc_agent.client.progress import Bar, Display
from lidc_agent.units import format_duration, format_size

SHOWN_AFTER_S, MOST_BARS = 0.3, 8


class Terminal(Display):
    """Draws progress bars and notes on stderr."""

    def __init__(self) -> None:
        # Each bar with its start time.
        self._bars: dict[Bar, float] = {}
        self._idle = threading.Event()
        self._drawing: threading.Thread | None = None

    def note(self, text: str) -> None:
        tell(text)

    @contextmanager
    def bar(self, label: str, total: int = 0) -> Iterator[Bar]:
        bar = Bar(label, total)
        self._bars[bar] = monotonic()
        if self._drawing is None and sys.stderr.isatty():
            self._idle.clear()
            self._drawing = threading.Thread(target=self._draw, daemon=True)
            self._drawing.start()
        try:
            yield bar
        finally:
            del self._bars[bar]
            if self._drawing and not self._bars:
                self._idle.set()
                self._drawing.join()
                self._drawing = None

    def _draw(self) -> None:
        if self._idle.wait(SHOWN_AFTER_S):
            return
        from rich.console import Console
        from rich.live import Live
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        def table() -> Table:
            grid, now = Table.grid(padding=(0, 1)), monotonic()
            shown = [
                (bar, now - began) for bar, began in self._bars.copy().items() if now - began >= SHOWN_AFTER_S
            ]
            for bar, took_s in shown[:MOST_BARS]:
                drawn = ProgressBar(bar.total or None, bar.done, width=20)
                grid.add_row(
                    Text(plain(bar.label)[:32]), drawn, Text(plain(bar.text or _amounts(bar, took_s)))
                )
            return grid

        with Live(get_renderable=table, console=Console(stderr=True), transient=True, redirect_stdout=False):
            self._idle.wait()


def _amounts(bar: Bar, took_s: float) -> str:
    if not (bar.total and bar.done):
        return format_size(bar.done)
    left = format_duration((bar.total - bar.done) * took_s / bar.done)
    return f"{format_size(bar.done)} of {format_size(bar.total)}, {left} left"
