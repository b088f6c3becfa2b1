"""Gives a store of audio a track of codes, or turns it into a token store."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from hvdac.codec.inference import check_codebooks, device_of
from hvdac.codec.tokenizer import Tokenizer
from hvdac.extraction.tracks import track_folder
from hvdac.store.folder import check_destination
from hvdac.store.store import Store
from hvdac.store.summary import describe
from hvdac.tasks.codec.config import check_stereo
from hvdac.torchkit.kernels.pointwise import compile_kernels
from hvdac.torchkit.layers import Options, set_options, uses_fast_layers
from hvdac.util.console import say
from hvdac.util.errors import UserError
from hvdac.util.locks import locked
from hvdac.workflows.common import Device, PathLike, model_name, workflow
from hvdac.workflows.load import on_device, share_weights
from hvdac.workflows.spreading import open_on_every_rank, write_shards
from hvdac.workflows.tracks import write_track

_WORTH_COMPILING = 1e10  # a rank's seconds of audio, times the parameters: 2 minutes for a DAC


def tokenize(
    model: PathLike,
    store: PathLike,
    out: PathLike | None = None,
    *,
    track: str | None = None,
    codebooks: int | None = None,
    checkpoint: str | int = "latest",
    keep_level: bool = False,
    overwrite: bool = False,
    device: Device = "auto",
    trust: PathLike | None = None,
) -> Store:
    """Writes the codes of a store's recordings as a token store or as a track of the store.

    It returns the store that it wrote to, open. Under a launcher the work is spread over the ranks.
    If it is killed, the same call carries on. After an append, a track gets only what is new.

    Args:
        model: The codec. It, `checkpoint` and `trust` are as for `load`.
        store: A store of audio. It is resampled if its rate is not the codec's.
        out: The token store's folder.
        track: The track's name, instead of `out`.
        codebooks: Keeps only the first so many.
        keep_level: Leaves each recording's level alone, instead of setting the codec's loudness.
        overwrite: Replaces what was made from another model or other audio.
        device: "cpu", "cuda", or "auto" for one GPU for each rank if there are GPUs.
    """
    if (out is None) == (track is None):
        raise UserError("Give either --out, for a token store, or --track, to add to the store.")
    with workflow() as cluster, Store(store) as source, ExitStack() as lock:
        if track is not None:
            track_folder(source, track)
        elif out is not None and source.path.resolve() == Path(out).resolve():
            raise UserError(f"{out} is the store of the audio. Give another --out, or a --track.")
        weights = share_weights(cluster, model, checkpoint, trust)
        source.require_audio()
        if (rate := weights.model["sample_rate"]) != source.sample_rate and cluster.rank == 0:
            say(f"{model} takes {rate} Hz, so the audio is resampled to that.")
        codec, builds = on_device(weights, cluster, device), []
        if codec.channels == 2:
            check_stereo(source)
        if codebooks is not None:
            check_codebooks(codec.module, codebooks)
        tokenizer = Tokenizer(weights, codec, source, not keep_level, codebooks)
        if out is not None and cluster.rank == 0:
            check_destination(Path(out))
            lock.enter_context(locked(Path(out)))
            builds.append(tokenizer.plan_store(Path(out)))
        seconds = source.lengths.sum() / source.sample_rate
        work = seconds / cluster.size * sum(one.numel() for one in codec.module.parameters())
        if work > _WORTH_COMPILING and uses_fast_layers(codec.module):
            compiled = compile_kernels(
                device_of(codec.module), torch.float32, cluster.local_rank > 0
            )
            set_options(codec.module, Options(compiled=compiled))
        if out is None:
            step = None if weights.step is None or Path(model).is_file() else weights.step
            given = {"checkpoint": step, "codebooks": codebooks, "trust": trust}
            flags = [f"--{key}={value}" for key, value in given.items() if value is not None]
            about: dict[str, Any]
            about = {"source": model_name(model), "flags": flags + ["--keep-level"] * keep_level}
            about["model"] = tokenizer.facts["model"]
            made = tokenizer.made()
            return write_track(
                cluster, source, track or "", made, about, tokenizer.compute, overwrite
            )
        for build in write_shards(cluster, builds, tokenizer.write_shard, overwrite):
            build.finish()
        written = open_on_every_rank(cluster, Path(out))
        if cluster.rank == 0:
            say(describe(written))
        return written
