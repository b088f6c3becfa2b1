"""Writes a trained DAC in the format of another library."""

from pathlib import Path
from typing import Literal

from hvdac.models.dac.export import export_dac, export_transformers
from hvdac.tasks.codec.weights import load_weights
from hvdac.util.console import say
from hvdac.util.errors import UserError
from hvdac.workflows.common import PathLike, model_name, workflow
from hvdac.workflows.load import import_trusted

_WRITERS = {"dac": export_dac, "transformers": export_transformers}


def export(
    model: PathLike,
    out: PathLike,
    *,
    checkpoint: str | int = "latest",
    format: Literal["dac", "transformers"] = "dac",
    sample_rate: int | None = None,
    trust: PathLike | None = None,
) -> Path:
    """Writes a DAC for Descript's package or for transformers, and returns `out`.

    That library loads and runs the result before it is put in place.

    Args:
        model: The codec. It, `checkpoint` and `trust` are as for `load`.
        out: The file to write, or for transformers the folder.
        format: The library that is to read it.
        sample_rate: The rate of weights whose file does not state one.
    """
    with workflow() as cluster:
        if format not in _WRITERS:
            raise UserError(f"There is no format {format!r}. Choose from: {', '.join(_WRITERS)}.")
        if cluster.rank == 0:
            import_trusted(trust)
            weights = load_weights(model_name(model), str(checkpoint), sample_rate)
            if sample_rate not in (None, stated := weights.model["sample_rate"]):
                raise UserError(f"{model} is a model for {stated} Hz. Leave --sample-rate out.")
            found = _WRITERS[format](weights.build_dac(), weights.loudness, Path(out))
            say(
                f"Wrote {out}. Loaded again with {format}, it gives {found}.\n"
                f"Its own `encode` does not set the level: bring audio to {weights.loudness:g} "
                "LUFS first, or use hvdac.load, to get the codes of a token store."
            )
        cluster.allgather(None)  # the others wait until the export exists
    return Path(out)
