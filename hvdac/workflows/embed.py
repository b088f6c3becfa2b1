"""Gives a store a track of a pretrained speech model's hidden states."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import AbstractContextManager
from fractions import Fraction
from functools import partial
from pathlib import Path

import numpy as np
import torch

from hvdac.cluster.protocol import Cluster
from hvdac.codec.batching import for_recordings, in_batches
from hvdac.codec.levels import StoredInput
from hvdac.extraction.tracks import Computed, track_folder
from hvdac.models.teachers import HubTeacher, Layers
from hvdac.sampling.sampler import Sampling
from hvdac.store.store import Store
from hvdac.torchkit.settings import default_settings
from hvdac.util.errors import UserError
from hvdac.workflows.common import Device, PathLike, model_name, workflow
from hvdac.workflows.load import rank_device
from hvdac.workflows.tracks import write_track

_MARGIN_SECONDS = 3  # that a window of a long recording shares with each neighbour
_LARGEST = float(np.finfo(np.float16).max)


def embed(
    model: PathLike,
    store: PathLike,
    *,
    track: str,
    layer: int | None = None,
    loudness: float = Sampling.loudness,
    keep_level: bool = False,
    overwrite: bool = False,
    device: Device = "auto",
) -> Store:
    """Adds a teacher's hidden states to a store as a track of float16, and returns the store, open.

    The work is spread, carried on and extended as that of `tokenize` is.

    Args:
        model: Whisper or a model of the wav2vec2 family, as a hub name or a folder.
        store: A store of audio. It is resampled if its rate is not the teacher's.
        track: The track's name.
        layer: As transformers numbers its `hidden_states`. By default it is the last.
        loudness: The LUFS to which each recording is set, which a run's `data.loudness` must be.
        keep_level: Leaves each recording's level alone instead.
        overwrite: Replaces a track that was made in another way.
        device: As for `tokenize`.
    """
    if not -70 < loudness <= 0:
        raise UserError(f"The loudness is {loudness}. Give it in LUFS, between -70 and 0.")
    with workflow() as cluster, Store(store) as source, default_settings(tf32=False):
        source.require_audio()
        track_folder(source, track)
        teacher = _load_in_turns(cluster, model_name(model), layer).to(rank_device(cluster, device))
        level, rate = None if keep_level else float(loudness), teacher.sample_rate

        def compute(numbers: range, scratch: Path) -> Generator[Computed, None, None]:
            def prepared(number: int) -> AbstractContextManager[Computed]:
                return StoredInput(source, number, 1).prepared(rate, level, scratch)

            hearers = partial(_states_of_clips, teacher), partial(_states, teacher)
            yield from for_recordings(source, numbers, prepared, *hearers)

        hop = Fraction(teacher.hop_length * source.sample_rate, rate).as_integer_ratio()
        made = {"kind": "teacher", "model": teacher.digest, "layer": teacher.layers[0]}
        made |= {"sample_rate": rate, "loudness": level, "invariant": False}
        made |= {"hop": [*hop], "group": 1, "dtype": "float16", "shape": [teacher.width]}
        flags = [
            f"--layer={teacher.layers[0]}",
            "--keep-level" if keep_level else f"--loudness={level:g}",
        ]
        about = {"source": model_name(model), "flags": flags}
        return write_track(cluster, source, track, made, about, compute, overwrite)


def _load_in_turns(cluster: Cluster, name: str, layer: int | None) -> HubTeacher:
    """Has one rank on each node fetch the teacher first, and checks that all have the same."""
    layers: Layers = "last" if layer is None else [layer]
    teacher = HubTeacher(name, layers) if cluster.local_rank == 0 else None
    cluster.allgather(None)
    teacher = teacher or HubTeacher(name, layers)
    if len(set(cluster.allgather(teacher.digest))) > 1:
        raise UserError(f"The nodes have different weights as {name}. Give all of them one folder.")
    return teacher


def _states(teacher: HubTeacher, blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yields the states of audio of any length, from windows that the teacher can hear whole."""
    hop, rate = teacher.hop_length, teacher.sample_rate
    size, margin = (x * rate // hop for x in (teacher.longest_seconds, _MARGIN_SECONDS))  # frames
    held, heard = np.zeros(0, np.float32), 0

    def states(audio: np.ndarray) -> np.ndarray:
        return _hear(teacher, [audio])[0]

    for block in blocks:
        held = np.concatenate([held, block.ravel()])
        while len(held) > size * hop:
            yield states(held[: size * hop])[heard : size - margin]
            held, heard = held[(size - 2 * margin) * hop :], margin
    yield states(held)[heard:]


def _states_of_clips(teacher: HubTeacher, clips: list[np.ndarray]) -> list[np.ndarray]:
    seconds = [clip.size / teacher.sample_rate for clip in clips]
    device, hear = next(teacher.parameters()).device, partial(_hear, teacher)
    return in_batches(clips, seconds, device, hear, lambda clip: hear([clip])[0])


@torch.no_grad()
def _hear(teacher: HubTeacher, clips: list[np.ndarray]) -> list[np.ndarray]:
    device = next(teacher.parameters()).device
    states = teacher.of_clips([torch.tensor(clip.ravel(), device=device) for clip in clips])
    return [one.clamp(-_LARGEST, _LARGEST).half().cpu().numpy() for one in states]
