"""What stack/deploy runs."""

from pathlib import Path

STACK_FOLDER = Path(__file__).resolve().parent.parent


def say(text: str) -> None:
    print(text, flush=True)
