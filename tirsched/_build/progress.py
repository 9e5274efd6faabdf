"""A progress bar for a build that turns out to be long."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

QUIET_SECONDS = 3.0


@contextmanager
def building(steps: int) -> Iterator["tqdm[Any]"]:
    """Its clock runs on between steps, as one of them may take seconds."""
    layout = "tirsched: building {n}/{total} |{bar}| {elapsed}"
    done = threading.Event()
    with tqdm(total=steps, delay=QUIET_SECONDS, miniters=0, bar_format=layout) as bar:

        def tick() -> None:
            while not done.wait(1):
                bar.update(0)

        threading.Thread(target=tick, daemon=True).start()
        try:
            yield bar
        finally:
            done.set()
