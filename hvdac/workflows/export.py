"""Writes a trained codec in the format of its family's own library, or in hvdac's."""

from functools import partial
from pathlib import Path

from hvdac.formats.export import export as export_weights
from hvdac.formats.load import load_weights
from hvdac.formats.original import with_original
from hvdac.formats.table import FORMATS, WRITTEN
from hvdac.util.console import say
from hvdac.util.errors import UserError
from hvdac.util.outputs import Outputs
from hvdac.workflows.card import model_card
from hvdac.workflows.common import PathLike, model_name, workflow
from hvdac.workflows.load import import_trusted


def export(
    model: PathLike,
    out: PathLike,
    *,
    checkpoint: str | int = "latest",
    format: str | None = None,
    sample_rate: int | None = None,
    original: PathLike | None = None,
    overwrite: bool = False,
    trust: PathLike | None = None,
) -> Path:
    """Writes a codec for another library or for `load`, and returns `out`.

    That library loads and runs the result before it is put in place.

    Args:
        model: The codec. It, `checkpoint` and `trust` are as for `load`.
        out: The file or folder to write.
        format: A choice of `hvdac export --format`. By default, it is hvdac for a .safetensors
            file, and otherwise the library of the model's family.
        sample_rate: The rate of weights whose file does not state one.
        original: For a new decoder, where the codec that it encodes through is now.
        overwrite: Replaces `out` even if hvdac did not write it, or if it is the model itself or
            the weights that the run started from.
    """
    with workflow() as cluster:
        if format not in (None, *WRITTEN):
            raise UserError(f"There is no format {format!r}. Choose from: {', '.join(WRITTEN)}.")
        if cluster.rank == 0:
            import_trusted(trust)
            weights = load_weights(model_name(model), str(checkpoint), sample_rate)
            if sample_rate not in (None, stated := weights.model["sample_rate"]):
                raise UserError(f"{model} is a model for {stated} Hz. Leave --sample-rate out.")
            if original is not None:
                weights = with_original(weights, model_name(original))
            is_run = weights.step is not None  # whose own files `check_apart` guards
            inputs = [] if is_run else [Path(model), *Path(model).glob("*")]
            outputs, card = (
                Outputs(inputs, overwrite),
                partial(model_card, weights, model_name(model)),
            )
            chosen, found = export_weights(weights, Path(out), format, outputs, card)
            say(f"Wrote {out}. Loaded again with {chosen}, it gives {found}.")
            if chosen == "onnx" and not (Path(out) / "encoder.onnx").exists():
                say("There is only decoder.onnx, since the original's encoder cannot be exported.")
            elif FORMATS[chosen].load().reload and not isinstance(weights.loudness, tuple):
                say(
                    f"Its own `encode` does not set the level: bring audio to {weights.loudness:g} "
                    "LUFS first, or use hvdac.load, to get the codes of a token store."
                )
        cluster.allgather(None)  # the others wait until the export exists
    return Path(out)
