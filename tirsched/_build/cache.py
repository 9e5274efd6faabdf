"""The disk cache. A file's name holds a digest of all that it follows from."""

import functools
import hashlib
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import platformdirs
import tvm
import tvm_ffi

import tirsched
from tirsched import schedules, tir_kernels, tuning_logs

_DIGEST_BYTES = 32


def path_for(name: str, *facts: object) -> Path:
    """The file for `name`, which has a suffix, given `facts` and this very code."""
    folder = os.environ.get("TIRSCHED_CACHE") or platformdirs.user_cache_dir("tirsched")
    known = repr([*facts, _sources(), tvm.__version__, tvm_ffi.__version__])
    return Path(folder, f"{hashlib.sha256(known.encode()).hexdigest()[:32]}-{name}")


@functools.cache
def _sources() -> str:
    """A digest of the code and the shipped logs, from which every kernel follows."""
    roots = [Path(p.__path__[0]) for p in (tirsched, schedules, tir_kernels, tuning_logs)]
    files = {f.resolve() for r in roots for f in r.rglob("*") if f.suffix in (".py", ".json")}
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(files)))).hexdigest()


def load(path: Path) -> bytes | None:
    """A file ends with its own digest, since loading a truncated library kills the process."""
    try:
        data = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        warnings.warn(f"{path} cannot be read, and is built again: {error}", stacklevel=2)
        return None
    if hashlib.sha256(data[:-_DIGEST_BYTES]).digest() == data[-_DIGEST_BYTES:]:
        return data[:-_DIGEST_BYTES]
    warnings.warn(f"{path} is damaged, and is built again", stacklevel=2)
    return None


def store(path: Path, write: Callable[[Path], object]) -> None:
    """Another process sees the whole file, or none. A build goes on without the cache."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            write(draft := Path(folder, path.name))
            with draft.open("ab") as file:
                file.write(hashlib.sha256(draft.read_bytes()).digest())
            draft.replace(path)
    except (OSError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        warnings.warn(f"kernels are not cached in {path.parent}: {cause}", stacklevel=1)


def remembered(path: Path, make: Callable[[], bytes]) -> bytes:
    if (data := load(path)) is not None:
        return data
    made = make()
    store(path, lambda draft: draft.write_bytes(made))
    return made
