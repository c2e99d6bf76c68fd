"""Device names in figures, whose font lacks many scripts and interprets `$` as mathtext."""

import functools
import unicodedata
from collections.abc import Sequence

from matplotlib import font_manager
from matplotlib.figure import Figure

_MAX_LABEL_LENGTH = 28


class NamedFigure(Figure):
    """A figure that replaces the names it cannot render with numbers.

    Args:
        width: Width in inches.
        height: Height in inches.
        names: Names to number from 1, so that several figures can share the numbers.

    Attributes:
        key: The replaced names by number, which the report lists below the figure.
    """

    def __init__(self, width: float, height: float, names: Sequence[str] = ()) -> None:
        super().__init__(figsize=(width, height), layout="constrained")
        self.key: dict[int, str] = {}
        self._numbers = {name: number for number, name in enumerate(names, 1)}

    def format_label(self, name: object, max_length: int = _MAX_LABEL_LENGTH) -> str:
        """Converts a name to a label.

        Args:
            name: Any text.
            max_length: A longer name is abbreviated and numbered.

        Returns:
            Text that matplotlib renders literally, and that differs for different names.
        """
        text = name = str(name)
        visible = " ".join("".join(c if _is_renderable(c) else " " for c in name).split())
        # Legends omit labels that start with an underscore.
        if visible != name or len(name) > max_length or name[:1] in ("", "#", "_"):
            number = self._numbers.setdefault(name, len(self._numbers) + 1)
            self.key[number] = name
            half_length = max_length // 2 - 3
            if len(visible) > 2 * half_length + 1:
                visible = f"{visible[:half_length]}…{visible[-half_length:]}"
            text = f"#{number} {visible}".rstrip()
        return text.replace("$", r"\$")


def _is_renderable(character: str) -> bool:
    # Not every release of matplotlib lays out right-to-left scripts.
    is_right_to_left = unicodedata.bidirectional(character) in ("R", "AL", "AN")
    return character.isprintable() and not is_right_to_left and ord(character) in _load_glyphs()


@functools.cache
def _load_glyphs() -> frozenset[int]:
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    return frozenset(font.get_charmap())
