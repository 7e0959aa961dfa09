"""The keyboard in a terminal."""

import importlib.util
import logging
import shlex
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..models.keyboard import Keyboard
from ..models.keyboard.suggestions import Suggestion

if TYPE_CHECKING:
    from ..experiment import Summary, Task

_SAMPLES = ("The United", "I ask the Congress", "We must", "Thank you, and God", "Our men and", "health")


def suggest_for_lines(run: Path) -> None:
    keyboard = Keyboard(run)
    for line in sys.stdin.buffer:
        sys.stdout.buffer.write(" ".join(keyboard.suggest(line.decode(errors="replace"))).encode() + b"\n")
        sys.stdout.buffer.flush()


def serve_keyboard(run: Path | None, require: str | None, options: dict[str, Any]) -> None:
    from ..edge_client.policy import Policy, conditions_in
    from ..keyboard.page import keyboard_page

    with keyboard_page(run, policy=Policy(conditions_in(require)), **options) as (url, session):
        print(f"The keyboard is at {url}", flush=True)
        if sys.stdin.isatty() and not session.view().device and importlib.util.find_spec("prompt_toolkit"):
            logging.getLogger("fedling").setLevel(logging.ERROR)  # a practice fleet reports on the page
            _type_in_terminal(lambda text: session.suggest(text).offers)
        else:
            print("Ctrl-C stops it.", flush=True)
            threading.Event().wait()


def _type_in_terminal(offers_after: Callable[[str], list[Suggestion]]) -> None:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

    keys = KeyBindings()

    def offers() -> list[Suggestion]:
        return offers_after(session.default_buffer.document.text_before_cursor)

    for rank, key in ((0, "tab"), (0, "f1"), (1, "f2"), (2, "f3")):

        @keys.add(key)
        def _accept(event: KeyPressEvent, rank: int = rank) -> None:
            for offer in offers()[rank : rank + 1]:
                event.current_buffer.delete_before_cursor(offer.erase)
                event.current_buffer.insert_text(offer.insert)

    print("Or type here, unstored. Tab takes the first word, F2 and F3 the others. Ctrl-D ends.")
    session = PromptSession[str](
        "> ", key_bindings=keys, bottom_toolbar=lambda: "  " + "   |   ".join(one.word for one in offers())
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
