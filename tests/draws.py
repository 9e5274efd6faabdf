"""Random workloads of every kernel, and random configurations for them."""

import dataclasses
import json
import random

from tirsched.schedules._rule import encode

FP8 = "float8_e4m3fn"


class Draw(random.Random):
    """`scale` multiplies the sizes: 1 suits the emulator."""

    def __init__(self, seed, scale):
        super().__init__(seed)
        self.scale, self.symbolic = scale, self.random() < 0.2

    def workload(self, kernel, hopper):
        self.hopper = hopper
        family = kernel.removeprefix("moe_").removeprefix("grouped_").removeprefix("paged_")
        family = {"gemv_q4": "gemv", "chunk_scan": "ssd", "ssd_step": "ssd"}.get(family, family)
        arguments = getattr(self, f"_{family}")(kernel)
        return f"{kernel}:" + ",".join(f"{name}={value}" for name, value in arguments.items())

    def config(self, case):
        """A candidate, or a legal neighbour of one, such as an edited log could hold."""
        config = self.choice(case.candidates()[: self.choice([1, 32, None])])
        for _ in range(self.choice([0, 0, 8])):
            config = case.decode(self.edited(config)) or config
        return config

    def edited(self, config):
        name, value = self.choice(list(dataclasses.asdict(config).items()))
        value = self.choice([0, 1, 2, 3, value // 2, value + 1, value + 8, 2 * value, 3 * value])
        return json.dumps(json.loads(encode(config)) | {name: value})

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

    def _count(self, most):
        return self.randint(1, most * self.scale)

    def _size(self, most, unit=1):
        """Often next to a tile's edge."""
        edge = 2 ** self.randint(3, (most * self.scale).bit_length() - 1) + self.randint(-1, 1)
        size = self.choice([self.randint(1, 8), edge, self._count(most), self._count(most)])
        return -(-size // unit) * unit

    def _some(self, **options):
        return {name: value for name, value in options.items() if self.random() < 0.3}

    def _half(self):
        return self.choice(["float16", "bfloat16"])

    def _gemv(self, kernel):
        group = self.choice([32, 64, 128])
        drawn = {"n": self._size(150, self.choice([1, 2, 8])), "dtype": self._half()}
        if kernel.endswith("q4"):
            drawn |= {"k": self._size(1200, group), "group": group}
        else:
            drawn["k"] = self._size(1200, self.choice([1, 2, 4, 8, 8]))
        if kernel.startswith("moe"):
            top_k = self.randint(1, 3)
            experts = top_k + self.randint(0, 4)
            return drawn | {"experts": experts, "top_k": top_k} | self._some(x_rows=top_k)
        drawn["m"] = self.choice([1, self.randint(1, 8)])
        return drawn | (
            self._some(layout="kn") if kernel == "gemv" else self._some(m=self._size(99))
        )

    def _product(self, kernel, unit):
        n = self._size(300, self.choice([1, 8, 8]))
        drawn = {"m": self._size(200), "n": n, "k": self._size(400, unit)}
        if kernel.startswith("grouped"):
            drawn |= {"groups": self.randint(1, 5), "m": self._size(70)}
        return drawn

    def _gemm(self, kernel):
        drawn = self._product(kernel, self.choice([1, 8, 8, 8])) | {"dtype": self._half()}
        return drawn | self._some(layout="kn") | (self._some(batch=3) if kernel == "gemm" else {})

    def _gemm_fp8(self, kernel):
        return self._product(kernel, 16) | self._some(scales="row")

    def _gemm_int4(self, kernel):
        dtype = FP8 if self.hopper and self.random() < 0.3 else self._half()
        group = self.choice([128, 256] if dtype == FP8 else [32, 64, 128, 256])
        options = self._some(batch=2, scale_dtype=self.choice([self._half(), "float32"]))
        return self._product(kernel, group) | {"group": group, "dtype": dtype} | options

    def _attention(self, kernel):
        kv_heads = self.randint(1, self.scale.bit_length() + 1)
        drawn = {
            "batch": self.randint(1, self.scale.bit_length() + 1),
            "q_len": self._size(150),
            "kv_len": self._size(300, self.choice([1, 8])),
            "heads": kv_heads * self.choice([1, 1, 2, 3]),
            "kv_heads": kv_heads,
            "dim": self.choice([32, 64, 128, 8 * self.randint(1, 32)]),
            "dtype": self._half(),
            "causal": self.choice([False, True, True, "top_left", "absolute"]),
        }
        drawn |= self._some(window=self._size(200), softcap=20, scale=0.2, lse=True, packed=True)
        if "packed" not in drawn:
            mask, bias = ("".join(map(self.choice, ("b1", "hg1", "qq1", "kk1"))) for _ in range(2))
            split = 128 * self.randint(1, 2)
            drawn |= self._some(
                mask=mask.replace("1111", "111k"), bias=bias.replace("1111", "11qk")
            )
            drawn |= self._some(split=split)
        if kernel == "paged_attention":
            drawn |= {"page": self.choice([16, 16, 1, 5, 8, 64, None])} | self._some(append=True)
            if self.symbolic and {"mask", "bias"} & drawn.keys():  # they then span whole pages
                drawn["kv_len"] += -drawn["kv_len"] % (drawn["page"] or 1)
        return drawn

    def _ssd(self, kernel):
        groups, dtype = self.randint(1, 2), self._half()
        heads = groups * self._count(2)
        dim = self.choice([64, 8 * self.randint(1, 16), 8 * self.randint(1, 32)])
        drawn = {"batch": self.randint(1, 2), "heads": heads, "groups": groups, "dim": dim}
        drawn |= {"state": self.choice([64, 128, 256]), "dtype": dtype}
        drawn |= self._some(weight_dtype=dtype, d=self.choice(["full", None]), z=True, xbc=True)
        if "z" in drawn:
            drawn |= self._some(z_row=heads * dim + 8 * self.randint(0, 3))
        if kernel == "chunk_scan":
            drawn |= self._some(cb_dtype="float32", state_layout="np")
        else:
            drawn |= self._some(state_dtype=dtype, dt_bias=True, softplus=True)
        if kernel == "ssd":
            drawn |= self._some(initial_states=True, final_states=True)
        if kernel != "ssd_step":
            drawn |= {"seq": self._size(200), "chunk": self.choice([64, 128, 256])}
            drawn |= self.choice([{}, {"lengths": True}, {"packed": True}])
        return drawn
