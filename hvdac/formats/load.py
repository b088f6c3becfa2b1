"""Loads a codec's weights from wherever they are: strictly, and without running a file's code."""

import re
from pathlib import Path

from hvdac.audio.loudness import as_rule
from hvdac.formats.common import repository
from hvdac.formats.credit import credit_for
from hvdac.formats.table import CHOICES, FORMATS, RELEASED
from hvdac.formats.weights import Format, Weights, build_codec, completed, misfits
from hvdac.models.spectral import new_decoder
from hvdac.util.console import say
from hvdac.util.errors import UserError


def load_weights(
    source: str | Path, checkpoint: str = "latest", sample_rate: int | None = None
) -> Weights:
    """Loads a path or a name in any format. `sample_rate` is for files that state none."""
    path = _fetched(str(source))
    kind, file = _located(path)
    if kind.choose:
        file = kind.choose(file, checkpoint)
    elif checkpoint != "latest":
        raise UserError(f"{path} is not a run's folder. Leave --checkpoint out.")
    assert kind.read
    weights = kind.read(file, sample_rate)
    if weights.step is not None and file != path:
        start = " It is the model that the run started from." if weights.step == 0 else ""
        say(f"Using step {weights.step:,} of {source}.{start}")
    for name, problem in misfits(build_codec(weights.model, file), weights.generator).items():
        raise UserError(
            f"{file}: the weights do not fit the model described: {name} {problem}. Save the model "
            "again, or choose another. If its class has changed since, restore the class."
        )
    try:
        loudness = as_rule(weights.loudness)
    except (ValueError, TypeError) as error:
        raise UserError(f"{file} has no valid loudness. Export the model again.") from error
    model = completed(weights.model, file)
    if model["type"] == new_decoder.TYPE and model["original_source"].startswith("./"):
        model["original_source"] = str((file.parent / model["original_source"]).resolve())
    credit = credit_for(str(source), path, weights.credit)
    return weights._replace(model=model, loudness=loudness, credit=credit)


def _located(path: Path) -> tuple[Format, Path]:
    for row in FORMATS.values():
        if found := (kind := row.load()).locate(path):
            is_within = path.is_dir() and found.is_file()  # and then it may be of any format
            return _located(found) if is_within else (kind, found)
    raise UserError(f"{path} holds no checkpoint, and no model. {CHOICES}")


def _fetched(source: str) -> Path:
    """Returns the path of a model, which is downloaded if `source` is a name and no path."""
    path = Path(source)
    if path.exists():
        return path
    if released := RELEASED.get(source) or RELEASED.get(f"dac-{source}"):
        from dac.utils import download

        say(f"Fetching Descript's {source}, unless it is in ~/.cache/descript...")
        try:
            return Path(download(*released))
        except (OSError, ValueError) as error:  # the errors of requests are OSErrors
            raise UserError(
                f"Descript's {source} cannot be downloaded ({str(error)[:200]}). Run `python -m "
                "dac download` on a machine with the internet, and give the file that it saves."
            ) from error
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(:.+)?", source) and not Path(path.parts[0]).is_dir():
        name, _, file = source.partition(":")
        if file or path.suffix not in repository.SUFFIXES:
            return repository.fetch(name, file)
    raise UserError(f"{source} does not exist. {CHOICES}")
