"""The kinds of argument that kernels take. Each knows its limit, and how to say it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Annotated, Any

HALF_DTYPES = ("float16", "bfloat16")
MAX_SIZE = 2**30  # leaves kernels room to round an int32 index up to a tile
PACKINGS = (False, True, "zeros")  # the last also clears the rows that no sequence owns
MOST_LISTED = 16  # tensors in one argument
Arguments = Mapping[str, Any]


def size(name: str, value: object, limit: int = MAX_SIZE) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= limit:
        raise ValueError(f"{name} must be an integer from 1 to {limit}, got {value!r}")
    return int(value)


def multiple(name: str, value: object, unit: int, of: str = "", limit: int = MAX_SIZE) -> None:
    if size(name, value, limit) % unit:
        wanted = f"{of} ({unit})" if of else unit
        raise ValueError(f"{name} must be a multiple of {wanted}, got {value}")


def one_of(name: str, value: object, options: Sequence[object]) -> None:
    if value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(str, options))}, got {value!r}")


@dataclass(frozen=True)
class Option(ABC):
    """It annotates a parameter of a kernel's function."""

    meaning: str  # for the manual

    @abstractmethod
    def check(self, name: str, arguments: Arguments) -> None:
        """Raises a `ValueError` that names the argument and its limit."""

    @property
    @abstractmethod
    def limit(self) -> str:
        """For the manual."""


@dataclass(frozen=True)
class Size(Option):
    most: int = MAX_SIZE
    unit: int | str = 1  # it is a multiple of this number, or of the argument of this name
    optional: bool = False  # it may be `None`

    def unit_in(self, arguments: Arguments) -> int:
        if isinstance(self.unit, int):
            return self.unit
        return 1 if arguments[self.unit] is None else size(self.unit, arguments[self.unit])

    def check(self, name: str, arguments: Arguments) -> None:
        if not self.optional or arguments[name] is not None:
            of = self.unit if isinstance(self.unit, str) else ""
            multiple(name, arguments[name], self.unit_in(arguments), of, self.most)

    @property
    def limit(self) -> str:
        unit = f"`{self.unit}`" if isinstance(self.unit, str) else self.unit
        most = f"2^{self.most.bit_length() - 1}" if self.most > 1024 else self.most
        span = f"1 to {most}" if unit == 1 else f"multiples of {unit} up to {most}"
        return span + ", `None`" * self.optional


@dataclass(frozen=True)
class Length(Size):
    """A size that `None` leaves symbolic."""

    optional: bool = True
    typical: int = 2048  # stands for a symbolic one, where something must be measured


@dataclass(frozen=True)
class Choice(Option):
    values: Sequence[object] = (False, True)  # "dtype" among them stands for that argument's value

    def values_in(self, arguments: Arguments) -> list[object]:
        return [arguments["dtype"] if value == "dtype" else value for value in self.values]

    def check(self, name: str, arguments: Arguments) -> None:
        one_of(name, arguments[name], self.values_in(arguments))

    @property
    def limit(self) -> str:
        words = (f'"{v}"' if isinstance(v, str) and v != "dtype" else v for v in self.values)
        return ", ".join(f"`{word}`" for word in words)


@dataclass(frozen=True)
class Choices(Choice):
    """One choice for several tensors, or a tuple with one for each."""

    count: int = 1

    def check(self, name: str, arguments: Arguments) -> None:
        value = arguments[name]
        apart = isinstance(value, tuple | list) and len(value) == self.count
        for one in value if apart else [value]:
            one_of(name, one, self.values_in(arguments))


class Positive(Option):
    limit = "1e-30 to 1e30, `None`"

    def check(self, name: str, arguments: Arguments) -> None:
        value = arguments[name]
        if value is not None and not (isinstance(value, Real) and 1e-30 < float(value) < 1e30):
            raise ValueError(f"{name} must be a number from 1e-30 to 1e30, got {value!r}")


class Interval(Option):
    limit = "`(low, high)` with 0 <= low <= high"

    def check(self, name: str, arguments: Arguments) -> None:
        ends = arguments[name]
        numbers = isinstance(ends, tuple | list) and all(isinstance(end, Real) for end in ends)
        if not numbers or len(ends) != 2 or not 0 <= ends[0] <= ends[1]:
            raise ValueError(f"{name} must be (low, high) with 0 <= low <= high, got {ends!r}")


@dataclass(frozen=True)
class Letters(Option):
    """An optional tensor's axes, a letter for each."""

    alphabets: Sequence[str]
    usual: str  # what `True` stands for

    def check(self, name: str, arguments: Arguments) -> None:
        value, alphabets = arguments[name], self.alphabets
        letters = self.usual if value == 1 else str(value)
        known = all(one in alphabet for one, alphabet in zip(letters, alphabets, strict=False))
        if value and (len(letters) != len(alphabets) or not known):
            raise ValueError(f"{name} must be True, or a letter each of {alphabets}, got {value!r}")

    @property
    def limit(self) -> str:
        alphabets = ", ".join(f"`{alphabet}`" for alphabet in self.alphabets)
        return f'`False`, a letter each of {alphabets}, or `True` for `"{self.usual}"`'


class Mod(Option):
    """A function of the user's. By the time it is checked, it has been traced into text."""

    limit = "a function, `None`"

    def check(self, name: str, arguments: Arguments) -> None:
        if not isinstance(arguments[name], str | None):
            raise ValueError(f"{name} must be a function, got {arguments[name]!r}")


class TensorList(Option):
    """By the time it is checked, it holds each tensor's shape and type."""

    limit = f"up to {MOST_LISTED} of `te.placeholder`"

    def check(self, name: str, arguments: Arguments) -> None:
        tensors = arguments[name]
        pairs = isinstance(tensors, tuple | list) and all(
            isinstance(t, tuple | list) for t in tensors
        )
        if not pairs or len(tensors) > MOST_LISTED:
            raise ValueError(f"{name} must be a list of at most {MOST_LISTED} tensors")


Half = Annotated[str, Choice("the type of the activations and the output", HALF_DTYPES)]
Batch = Annotated[int | None, Length("sequences", typical=8)]
