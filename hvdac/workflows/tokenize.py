"""Wires a codec and a store of audio to the store of its codes."""

import functools
from contextlib import ExitStack
from pathlib import Path

import torch

from hvdac.cluster.protocol import Cluster, on_rank_zero
from hvdac.data.store import Store, check_destination
from hvdac.data.summary import describe
from hvdac.tasks.codec.inference import ready
from hvdac.tasks.codec.tokens import plan_tokens, write_tokens
from hvdac.tasks.codec.weights.sources import load
from hvdac.torchkit.kernels.layers import Layers
from hvdac.torchkit.kernels.pointwise import compile_kernels
from hvdac.util.console import say
from hvdac.util.errors import UserError
from hvdac.util.files import locked
from hvdac.workflows.common import Device
from hvdac.workflows.spreading import write_shards

_WORTH_COMPILING = 60  # seconds of audio a rank


def tokenize_store(
    cluster: Cluster,
    model: str,
    checkpoint: str,
    store: Path,
    out: Path,
    levelled: bool,
    overwrite: bool,
    device: Device,
) -> None:
    if store.resolve() == out.resolve():
        raise UserError(f"{out} is the store of the audio. Give another folder to --out.")
    with Store(store) as source, ExitStack() as held:
        weights = on_rank_zero(cluster, lambda: load(model, checkpoint)._replace(critics=None))
        weights.model.check(source)
        builds = []
        if cluster.rank == 0:
            check_destination(out)
            held.enter_context(locked(out))
            builds.append(plan_tokens(weights, source, out, levelled))
        codec = ready(weights, cluster, device)
        long = source.lengths.sum() > _WORTH_COMPILING * source.sample_rate * cluster.size
        fused = long and compile_kernels(codec.device, torch.float32, cluster.local_rank > 0)
        layers = Layers(fused=fused).frozen()
        work = functools.partial(write_tokens, layers, codec, source, levelled)
        for build in write_shards(cluster, builds, work, overwrite):
            build.finish()
        if cluster.rank == 0:
            with Store(out) as written:
                say(describe(written))
