"""Fine-tuning: what --init names, and how it changes a run's config."""

from pathlib import Path

from hvdac.engine.checkpoints import peek
from hvdac.tasks.codec.config import CodecConfig, Model, Origin
from hvdac.tasks.codec.weights.sources import Weights, load
from hvdac.util.console import say
from hvdac.util.settings import parse, plain


def find_origin(
    source: str, config: CodecConfig, run: Path
) -> tuple[CodecConfig, Origin, Weights | None]:
    """The config with the weights' architecture, and the weights unless the run has begun.

    A run that has begun needs its source no more, which may since have gone or trained on.
    """
    state = begun.state if (begun := peek(run)) else {}
    saved = Origin(**state["origin"]) if state.get("origin") else None
    weights = None if saved and saved.source == source else load(source)
    if saved and (weights is None or weights.digest() == saved.digest):
        return _with_model(config, parse(Model, state["model"], run), source), saved, None
    assert weights
    changes = [
        f"{key} {value}"
        for key, value in plain(weights.model).items()
        if value != plain(config.model)[key] and key != "latent_dim"
    ]
    if changes:
        say(f"The architecture is that of {source}, and not the config's: {', '.join(changes)}.")
    if weights.discriminators not in (None, config.discriminator):
        say(f"The discriminator of {source} is not the config's, so a fresh one is trained.")
        weights = weights._replace(critics=None, discriminator_updates=0)
    origin = Origin(source, weights.digest(), weights.discriminator_updates)
    return _with_model(config, weights.model, source), origin, weights


def _with_model(config: CodecConfig, model: Model, source: str) -> CodecConfig:
    return parse(CodecConfig, plain(config) | {"model": plain(model)}, f"The config, with {source}")
