"""The command line of a benchmark that gives rows for h100.json."""

import argparse
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import tirsched
from tirsched._results import read_rows, update_row
from tirsched._targets import require_gpu

Rows = Callable[[argparse.Namespace], Iterable[dict[str, Any]]]


def print_rows(parser: argparse.ArgumentParser, rows: Rows) -> None:
    parser.add_argument("--json", metavar="FILE", type=Path, help="update this file row by row")
    arguments = parser.parse_args()
    if arguments.json:  # a file that cannot be read is refused before anything is timed
        read_rows(arguments.json)
    tirsched.use_pip_cuda()
    require_gpu("timing")
    for row in rows(arguments):
        print(row, flush=True)
        if arguments.json:
            update_row(arguments.json, row)
