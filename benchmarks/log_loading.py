"""Times the loading of log folders of 1,000 and 10,000 records. It needs no GPU."""

import itertools
import tempfile
import timeit
from pathlib import Path

from tirsched._logs.folder import RECORDS, shipped_folders
from tirsched._logs.reader import lookup_in

lines = (shipped_folders()[-1] / RECORDS).read_bytes().splitlines(keepends=True)
for count in (1000, 10000):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, RECORDS).write_bytes(b"".join(itertools.islice(itertools.cycle(lines), count)))
        seconds = min(timeit.repeat(lambda: lookup_in(folder), number=1))
    print(f"{count} records: {seconds * 1e3:.0f} ms")
