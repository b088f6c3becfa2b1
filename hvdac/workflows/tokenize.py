"""Turns a store of audio into a token store."""

import functools
from contextlib import ExitStack
from pathlib import Path

import torch

from hvdac.codec.inference import device_of
from hvdac.codec.tokens import plan_tokens, write_tokens
from hvdac.store.folder import check_destination
from hvdac.store.store import Store
from hvdac.store.summary import describe
from hvdac.tasks.codec.config import check_stereo
from hvdac.torchkit.kernels.pointwise import compile_kernels
from hvdac.torchkit.layers import Options, set_options, uses_fast_layers
from hvdac.util.console import say
from hvdac.util.errors import UserError
from hvdac.util.locks import locked
from hvdac.workflows.common import Device, PathLike, workflow
from hvdac.workflows.load import on_device, share_weights
from hvdac.workflows.spreading import open_on_every_rank, write_shards

_WORTH_COMPILING = 60  # seconds of audio for each rank


def tokenize(
    model: PathLike,
    store: PathLike,
    out: PathLike,
    *,
    checkpoint: str | int = "latest",
    keep_level: bool = False,
    overwrite: bool = False,
    device: Device = "auto",
    trust: PathLike | None = None,
) -> Store:
    """Writes the codes of a store's recordings as a token store, and returns that, open.

    Under a launcher the work is spread over the ranks. If it is killed, the same call carries on.

    Args:
        model: The codec. It, `checkpoint` and `trust` are as for `load`.
        store: A store of audio. It is resampled if its rate is not the codec's.
        out: The token store's folder.
        keep_level: Leaves each recording's level alone, instead of setting the codec's loudness.
        overwrite: Replaces a token store that was made from another model or other audio.
        device: "cpu", "cuda", or "auto" for one GPU for each rank if there are GPUs.
    """
    out = Path(out)
    with workflow() as cluster, Store(store) as source, ExitStack() as lock:
        if source.path.resolve() == out.resolve():
            raise UserError(f"{out} is the store of the audio. Give another folder to --out.")
        weights = share_weights(cluster, model, checkpoint, trust)
        source.require_audio()
        if (rate := weights.model["sample_rate"]) != source.sample_rate and cluster.rank == 0:
            say(f"{model} takes {rate} Hz, so the audio is resampled to that.")
        codec, builds = on_device(weights, cluster, device), []
        if codec.channels == 2:
            check_stereo(source)
        if cluster.rank == 0:
            check_destination(out)
            lock.enter_context(locked(out))
            builds.append(plan_tokens(weights, codec, source, out, not keep_level))
        seconds = source.lengths.sum() / source.sample_rate
        if seconds > _WORTH_COMPILING * cluster.size and uses_fast_layers(codec.module):
            compiled = compile_kernels(
                device_of(codec.module), torch.float32, cluster.local_rank > 0
            )
            set_options(codec.module, Options(compiled=compiled))
        work = functools.partial(write_tokens, codec, source, not keep_level)
        for build in write_shards(cluster, builds, work, overwrite):
            build.finish()
        written = open_on_every_rank(cluster, out)
        if cluster.rank == 0:
            say(describe(written))
        return written
