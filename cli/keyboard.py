"""The keyboard in a terminal."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from ..models.keyboard import Keyboard, split_last_word

if TYPE_CHECKING:
    from ..experiment import Summary, Task

_SAMPLES = ("The United", "I ask the Congress", "We must", "Thank you, and God", "Our men and", "health")


def type_with(run: Path) -> None:
    keyboard = Keyboard(run)
    if not sys.stdin.isatty():
        for line in sys.stdin:
            print(" ".join(keyboard.suggest(line)), flush=True)
        return

    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

    keys = KeyBindings()

    def suggestions() -> list[str]:
        return keyboard.suggest(session.default_buffer.document.text_before_cursor)

    for rank, key in ((0, "tab"), (0, "f1"), (1, "f2"), (2, "f3")):

        @keys.add(key)
        def _accept(event: KeyPressEvent, rank: int = rank) -> None:
            buffer = event.current_buffer
            for word in suggestions()[rank : rank + 1]:
                before, begun = split_last_word(buffer.document.text_before_cursor)
                buffer.delete_before_cursor(len(begun))
                gap = " " if before and not begun and not before[-1].isspace() else ""
                buffer.insert_text(f"{gap}{word.capitalize() if begun[:1].isupper() else word} ")

    print("Type. Tab takes the first suggestion, F2 and F3 the others. Ctrl-D ends.")
    session = PromptSession[str](
        "> ", key_bindings=keys, bottom_toolbar=lambda: "  " + "   |   ".join(suggestions())
    )
    try:
        while True:
            session.prompt()
    except (EOFError, KeyboardInterrupt):
        return


def show_demo_keyboard(task: "Task", summary: "Summary", run: Path) -> None:
    from ..firmware_sim import bigram_baseline
    from .display import console, table

    accuracy = table("Next word of held-out text", "top-1", "top-3")
    for name, metrics in (
        ("Fedling, federated", summary.metrics),
        ("back-off bigram, central", bigram_baseline(task)),
    ):
        accuracy.add_row(name, f"{metrics['top1']:.1%}", f"{metrics['top3']:.1%}")
    keyboard, samples = Keyboard(run), table("Typed", "Suggested")
    for text in _SAMPLES:
        samples.add_row(f"{text} ...", ", ".join(keyboard.suggest(f"{text} ")))
    for part in (accuracy, samples):
        console.print()
        console.print(part)
    console.print(f"\nTry it: {shlex.join([_own_command(), 'keyboard', str(run)])}", soft_wrap=True)


def _own_command() -> str:
    """As it was typed, since its environment may not be on the PATH."""
    return sys.argv[0] if Path(sys.argv[0]).name == "fedling" else "fedling"
