"""Random workloads, drawn from each kernel's spec, and random configurations for them."""

import dataclasses
import random
from contextlib import suppress

from tirsched.schedules.core.log_format import encode
from tirsched.tir_kernels import _options as options
from tirsched.tir_kernels._spec import KERNELS

# How large a size may be in the emulator. Any other is a count of a few.
LARGEST = {"m": 150, "n": 250, "k": 600, "q_len": 150, "kv_len": 300, "seq": 200, "window": 200}
LARGEST |= {"dim": 256, "v_dim": 256, "page": 64, "split": 256, "z_row": 600, "rope_dim": 64}
LARGEST |= {"tokens": 70, "hidden": 256, "inner": 160}


class Draw(random.Random):
    """`scale` multiplies the sizes: 1 suits the emulator."""

    def __init__(self, seed, scale):
        super().__init__(seed)
        self.scale, self.symbolic = scale, self.random() < 0.2

    def workload(self, kernel, hopper):
        spec = KERNELS[kernel]
        while True:
            drawn = self._arguments(spec)
            text = f"{kernel}:" + ",".join(
                f"{name}={value}" for name, value in drawn.items() if value != ()
            )
            with suppress(ValueError):  # a limit that spans several options
                spec.checked(drawn)
                if self._has_inputs(drawn) and (
                    hopper or "float8" not in text or "attention" in kernel
                ):
                    return text.replace("'", "")

    def config(self, case):
        """A candidate, or a legal neighbour of one, such as an edited log could hold."""
        config = self.choice(case.candidates()[: self.choice([1, 32, None])])
        for _ in range(self.choice([0, 0, 8])):
            config = case.decode(self.edited(config)) or config
        return config

    def edited(self, config):
        name, value = self.choice(list(dataclasses.asdict(config).items()))
        value = self.choice([0, 1, 2, 3, value // 2, value + 1, value + 8, 2 * value, 3 * value])
        return encode(dataclasses.replace(config, **{name: value}))

    def shorten(self, tensors):
        """Makes ragged what the inputs' lengths and offsets had equal."""
        for name, tensor in tensors.items():
            values = tensor.tolist() if name.endswith(("lengths", "offsets")) else None
            if name == "lengths":
                values = [self.choice([most, self.randint(0, most)]) for most in values]
            elif values:
                values[1:-1] = sorted(self.randint(0, values[-1]) for _ in values[2:])
            if values:
                tensor.copy_(tensor.new_tensor(values))

    def _arguments(self, spec):
        drawn = dict(spec.defaults)
        # A size may be a multiple of another argument, and a choice may stand for `dtype`.
        order = sorted(spec.options, key=lambda n: (n != "dtype", self._follows(spec.options[n])))
        for name in order:
            if name not in drawn or self.random() < 0.4:
                drawn[name] = self._value(name, spec.options[name], drawn)
        return drawn

    def _follows(self, option):
        return isinstance(getattr(option, "unit", 1), str)

    def _value(self, name, option, drawn):
        match option:
            case options.Size():
                absent = option.optional and not isinstance(option, options.Length)
                return None if absent and self.random() < 0.2 else self._size(name, option, drawn)
            case options.Choices():
                return tuple(self.choice(option.values_in(drawn)) for _ in range(option.count))
            case options.Choice():
                return self.choice(option.values_in(drawn))
            case options.Letters():  # the longer axes are the more usual
                return "".join(self.choice(letters[0] + letters) for letters in option.alphabets)
            case options.Positive():
                return self.choice([0.2, 20] if name == "softcap" else [0.05, 0.2])
            case options.Mod() | options.TensorList():  # a workload's text has no functions
                return drawn[name]
            case options.Interval():
                return 0.01, self.choice([0.05, 1])
        raise NotImplementedError(f"no draw for {option}")

    def _size(self, name, option, drawn):
        """Often next to a tile's edge."""
        unit = option.unit_in(drawn)
        if name not in LARGEST:
            return unit * self.randint(1, self.scale.bit_length() + 2)
        most = min(LARGEST[name] * self.scale, option.most)
        edge = 2 ** self.randint(3, most.bit_length() - 1) + self.randint(-1, 1)
        size = self.choice([self.randint(1, 8), edge, *(self.randint(1, most) for _ in "12")])
        unit = unit if unit > 1 else self.choice([1, 2, 8, 8])
        return min(-(-size // unit) * unit, option.most)

    def _has_inputs(self, drawn):
        """Whether the reference can make inputs for these arguments."""
        keyed = any(str(drawn.get(name)).endswith("k") for name in ("mask", "bias"))
        whole_pages = drawn.get("kv_len", 0) % (drawn.get("page") or 1) == 0
        distinct_experts = drawn.get("top_k", 0) <= drawn.get("experts", 0)
        return distinct_experts and (whole_pages or not (self.symbolic and keyed))
