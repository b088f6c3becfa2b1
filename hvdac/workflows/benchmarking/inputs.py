"""What a benchmark's step reads: a store of the user's, or noise with the tracks that it needs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import soundfile

from hvdac.cluster.protocol import Cluster
from hvdac.config.loading import Config
from hvdac.corpus.recipe import Group, Recipe
from hvdac.extraction.extract import extract_here
from hvdac.models.teachers import DEFAULT_TEACHER
from hvdac.store.store import Store
from hvdac.tasks.codec.config import CodecConfig
from hvdac.tasks.planner import Init, Start
from hvdac.util.errors import UserError
from hvdac.workflows.embed import embed
from hvdac.workflows.tokenize import tokenize


@contextmanager
def with_inputs(
    config: Config, store: Path | None, init: str | None, scratch: Path, cluster: Cluster
) -> Iterator[tuple[Config, Start, Store]]:
    """Yields the config as a run would complete it, the weights to start from, and the store."""
    planner, settings, start = config.planner, config.settings, Start()
    if init or settings.from_codes.track:
        settings, start = planner.find_start(
            settings, Init(init, False, config.overridden, False, [store] if store else []), None
        )
    if store is None:
        store = noise_store(scratch, settings.data_rate(), settings.is_stereo())
        _add_tracks(store, settings, init, cluster)
    with Store(store) as opened:
        planner.check_stores(settings, [opened], [])
        settings, _ = planner.with_tracks(settings, start, [opened], {})
        yield replace(config, settings=settings), start, opened


def noise_store(folder: Path, rate: int, stereo: bool = False) -> Path:
    """Makes a store of 30 seconds of noise within `folder`."""
    noise = np.random.default_rng(0).normal(0, 0.1, (30 * rate, 2 if stereo else 1))
    soundfile.write(folder / "noise.wav", noise, rate)
    recipe = Recipe(rate, {"noise": Group(["noise.wav"])}, channels="keep" if stereo else "mix")
    return extract_here(folder / "store", recipe, folder)


def _add_tracks(store: Path, settings: CodecConfig, init: str | None, cluster: Cluster) -> None:
    """Makes the tracks of codes and of a teacher. It cannot make a user's own."""
    built_in = (part.config for part in settings.loss_parts().values() if ":" not in part.name)
    readers = sorted(built_in, key=lambda one: hasattr(one, "model"))  # whose teacher then wins
    taught = {one.track: one for one in readers if getattr(one, "track", None)}
    codes = settings.from_codes.track
    if set(settings.sampling().tracks) - taught.keys() or (cluster.size > 1 and (codes or taught)):
        raise UserError("This config reads tracks. Give --train a store that has them.")
    if codes and init:
        tokenize(init, store, track=codes).close()
    for name, loss in taught.items():
        model, [layer] = (
            getattr(loss, "model", DEFAULT_TEACHER),
            getattr(loss, "layers", ()) or [None],
        )
        level, keep = settings.data.loudness, bool(settings.data.loudness_range)
        embed(model, store, track=name, layer=layer, loudness=level, keep_level=keep).close()
