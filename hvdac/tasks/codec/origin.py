"""Fine-tuning: what --init names, and how it changes a run's config."""

from dataclasses import replace
from pathlib import Path

from hvdac.console import say
from hvdac.engine.checkpoints import peek
from hvdac.settings import parse, plain
from hvdac.tasks.codec.config import CodecConfig, Model, Origin
from hvdac.tasks.codec.weights.sources import Weights, load


def find_origin(
    source: str, config: CodecConfig, run: Path
) -> tuple[CodecConfig, Origin, Weights | None]:
    """The config with the weights' architecture, and the weights unless the run has begun.

    A run that has begun needs its source no more, which may since have gone or trained on.
    """
    state = begun.state if (begun := peek(run)) else {}
    if (origin := state.get("origin")) and origin["source"] == source:
        return replace(config, model=parse(Model, state["model"], run)), Origin(**origin), None
    weights = load(source)
    changes = [
        f"{key} {value}"
        for key, value in plain(weights.model).items()
        if value != plain(config.model)[key] and key != "latent_dim"
    ]
    if changes:
        say(f"The architecture is that of {source}, and not the config's: {', '.join(changes)}.")
    if weights.discriminators not in (None, config.discriminator):
        say(f"The discriminator of {source} is not the config's, so a fresh one is trained.")
        weights = weights._replace(critics=None)
    origin = Origin(source, weights.digest(), weights.critics is not None)
    return replace(config, model=weights.model), origin, weights
