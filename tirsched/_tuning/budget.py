"""Where a module's trials go, and what they gained."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from tirsched._tuning.tasks import Task

LEAST_TRIALS = 4


def allotted(tasks: Sequence[Task], seconds: Mapping[Task, float], trials: int) -> dict[Task, int]:
    """In each Relax function the kernel with the most time gets `trials`, and the others a part."""
    most: dict[tuple[str, int], float] = defaultdict(float)
    for task in tasks:
        for use, calls in task.calls.items():
            most[use] = max(most[use], calls * seconds[task])

    def share(task: Task) -> float:
        return max((n * seconds[task] / most[use] for use, n in task.calls.items()), default=1)

    return {t: max(math.ceil(trials * share(t)), min(trials, LEAST_TRIALS)) for t in tasks}


def table(before: Mapping[Task, float], after: Mapping[Task, float]) -> str:
    """The most time first."""
    lines = [f"{'calls':>6} {'before, us':>11} {'after, us':>11} {'gain':>6}  kernel"]
    for task in sorted(before, key=lambda task: -task.calls.total() * before[task]):
        times = f"{before[task] * 1e6:11.2f} {after[task] * 1e6:11.2f}"
        lines.append(
            f"{task.calls.total():6} {times} {before[task] / after[task]:5.2f}x  {task.name}"
        )
    return "\n".join(lines)
