"""The tuner's progress bar."""

import sys
import time

_WIDTH = 24


class Progress:
    def __init__(self, name: str, total: int) -> None:
        self._name, self._total = name, total
        self._done = self._failed = 0
        self._start = time.monotonic()
        self._draw(None)

    def advance(self, best: float | None, error: str | None) -> None:
        self._done += 1
        if error:
            self._failed += 1
            erase = "\r\033[K" if sys.stderr.isatty() else ""
            print(
                f"{erase}trial {self._done} failed: {error.strip().splitlines()[0]}",
                file=sys.stderr,
            )
        self._draw(best)

    def _draw(self, best: float | None) -> None:
        finished, live = self._done == self._total, sys.stderr.isatty()
        if not (finished or live):
            return
        filled = _WIDTH * self._done // self._total if self._total else _WIDTH
        line = f"[{'#' * filled:<{_WIDTH}}] {self._done}/{self._total} trials"
        line += f" in {time.monotonic() - self._start:.0f} s"
        line += f", {self._failed} failed" if self._failed else ""
        line += f", best {best * 1e6:.2f} us" if best else ""
        line += f"  {self._name}\n" if finished else ""
        print("\r\033[K" * live + line, end="", file=sys.stderr, flush=True)
