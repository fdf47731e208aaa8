"""The Typer application and the consoles that all commands share."""

from collections.abc import Iterator
from typing import Any

import typer
from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment
from rich.text import Text

from hsrblocks.terminal import escape_control_characters


class EscapingConsole(Console):
    """A console that interprets neither markup nor control characters, because names and metadata are user input."""

    def __init__(self, *, stderr: bool = False) -> None:
        super().__init__(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)

    def render_str(self, text: str, **options: Any) -> Text:
        """Escape a string before layout, so that a table measures the width that it prints."""
        return super().render_str(escape_control_characters(text, keep_newlines=True), **options)

    def render(self, renderable: RenderableType, options: ConsoleOptions | None = None) -> Iterator[Segment]:
        """Escape the text of any other renderable, such as the description of a progress bar."""
        for segment in super().render(renderable, options):
            if segment.control:  # rich's own cursor movement
                yield segment
            else:
                yield segment._replace(text=escape_control_characters(segment.text, keep_newlines=True))


app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
console = EscapingConsole()
stderr_console = EscapingConsole(stderr=True)


@app.callback()
def _define_root_command() -> None:
    """Hyperspectral super-resolution."""
