"""Compiles one tile shape of each Triton kernel for each set of types in a bf16 step, with no GPU.

A small codec takes a step on the meta device, and each launch is compiled instead of run. It needs
a process of its own, since Triton chooses between compiling and interpreting when it is imported.
Triton's specialisation on alignment is left out.
"""

import tempfile
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from hvdac import Store
from hvdac.config.loading import load_config
from hvdac.torchkit.kernels import fused, triton_kernels
from hvdac.workflows.benchmarking.count import task_on_meta
from hvdac.workflows.benchmarking.counting import WorkCounter
from hvdac.workflows.benchmarking.inputs import noise_store

TYPES = {
    torch.float32: "*fp32",
    torch.bfloat16: "*bf16",
    torch.int64: "*i64",
    int: "i32",
    float: "fp32",
}
forms = {}


def type_of(value):
    if isinstance(value, tuple):
        return tuple(map(type_of, value))
    return "constexpr" if value is None else TYPES[getattr(value, "dtype", type(value))]


def note(name, grid, *arguments, **constants):
    kernel = getattr(triton_kernels, name)
    given = dict(zip(kernel.arg_names, arguments, strict=False))
    signature = {key: type_of(value) for key, value in given.items()}
    signature |= dict.fromkeys(constants, "constexpr")
    constants |= {key: None for key, value in given.items() if value is None}
    forms.setdefault((name, str(signature)), ASTSource(kernel, signature, constants))


class Launching(WorkCounter):
    """Runs the Python of hvdac's operators, which the meta device would skip."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "hvdac":
            return getattr(fused, f"_{operator.overloadpacket.__name__}")._init_fn(*args)
        return super().__torch_dispatch__(operator, types, args, kwargs)


config = load_config(
    "tiny",
    ["model={encoder_dim: 32, encoder_rates: [4], decoder_rates: [2, 2], n_codebooks: 1}"],
    discriminator={"periods": [2], "fft_sizes": []},
    batch_size=1,
    compile=False,
)
with tempfile.TemporaryDirectory() as folder, Store(noise_store(Path(folder), 16000)) as store:
    task = task_on_meta(config, store)
    task.use_fused_kernels(True)
    with mock.patch.object(fused, "_launch", note), Launching():
        task.train_batch(0, task.batch(0))
for (name, _), source in forms.items():
    for capability in (80, 90):
        assert triton.compile(source, target=GPUTarget("cuda", capability, 32)).asm["cubin"]
        print(name, f"sm_{capability}")
