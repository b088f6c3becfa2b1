"""Writes a trained codec in the format of its family's own library, or in hvdac's."""

from pathlib import Path
from typing import Literal

from hvdac.codec.weights import check_replaceable, load_weights
from hvdac.formats import export as formats
from hvdac.util.console import say
from hvdac.util.errors import UserError
from hvdac.util.outputs import Outputs
from hvdac.workflows.common import PathLike, model_name, workflow
from hvdac.workflows.load import import_trusted


def export(
    model: PathLike,
    out: PathLike,
    *,
    checkpoint: str | int = "latest",
    format: Literal["dac", "transformers", "snac", "diffusers", "voxcpm", "hvdac"] | None = None,
    sample_rate: int | None = None,
    overwrite: bool = False,
    trust: PathLike | None = None,
) -> Path:
    """Writes a codec for another library or for `load`, and returns `out`.

    That library loads and runs the result before it is put in place.

    Args:
        model: The codec. It, `checkpoint` and `trust` are as for `load`.
        out: The file to write, or for transformers, snac and diffusers the folder.
        format: The library that is to read it. By default, that is hvdac for a .safetensors file,
            and otherwise the library of the model's family.
        sample_rate: The rate of weights whose file does not state one.
        overwrite: Replaces `out` even if hvdac did not write it, or if it is the model itself or
            the weights that the run started from.
    """
    with workflow() as cluster:
        if format not in (None, *formats.FORMATS):
            choices = ", ".join(formats.FORMATS)
            raise UserError(f"There is no format {format!r}. Choose from: {choices}.")
        if cluster.rank == 0:
            import_trusted(trust)
            weights = load_weights(model_name(model), str(checkpoint), sample_rate)
            if sample_rate not in (None, stated := weights.model["sample_rate"]):
                raise UserError(f"{model} is a model for {stated} Hz. Leave --sample-rate out.")
            codec = weights.build()
            chosen = format or formats.choose_format(codec, Path(out))
            is_run = weights.step is not None  # whose own files `check_apart` guards
            inputs = [] if is_run else [Path(model), *Path(model).glob("*")]
            check_replaceable(Path(out), chosen, Outputs(inputs, overwrite), weights.origin)
            found = formats.export(codec, weights.as_model(), Path(out), chosen)
            say(f"Wrote {out}. Loaded again with {chosen}, it gives {found}.")
            if chosen != formats.OWN and not isinstance(weights.loudness, tuple):
                say(
                    f"Its own `encode` does not set the level: bring audio to {weights.loudness:g} "
                    "LUFS first, or use hvdac.load, to get the codes of a token store."
                )
        cluster.allgather(None)  # the others wait until the export exists
    return Path(out)
