"""Commands that use a trained codec."""

import io
from pathlib import Path

import click

from hvdac.cli.options import PATH, Device, checkpoint, device
from hvdac.util.console import say
from hvdac.util.errors import UserError


@click.command()
@click.argument("model", metavar="RUN")
@click.option("--out", required=True, type=PATH, help="The file, or for transformers the folder.")
@click.option(
    "--format", "kind", type=click.Choice(["dac", "transformers"]), default="dac", show_default=True
)
@checkpoint
def export(model: str, out: Path, kind: str, checkpoint: str) -> None:
    """Write a run's codec for Descript's package, or for transformers.

    That library loads and runs the result before it is put in place. RUN may also be anything
    else that --init takes, which is then converted.
    """
    from hvdac.tasks.codec.weights.export import export_dac, export_transformers
    from hvdac.tasks.codec.weights.sources import load

    found = (export_dac if kind == "dac" else export_transformers)(load(model, checkpoint), out)
    say(f"Wrote {out}. Loaded again with {kind}, it gives {found}.")


@click.command()
@click.argument("model")
@click.argument("audio", nargs=-1, required=True, type=PATH)
@click.option("--out", required=True, type=PATH, help="The folder for the WAV files.")
@checkpoint
@device
def reconstruct(
    model: str, audio: tuple[Path, ...], out: Path, checkpoint: str, device: Device
) -> None:
    """Pass AUDIO files through MODEL: a run, or anything else that --init takes.

    Each comes out as OUT/NAME.wav, with its own rate, channels, length and loudness.
    """
    import soundfile

    from hvdac.cluster.protocol import OneProcess
    from hvdac.data.decode import read_whole
    from hvdac.tasks.codec.inference import ready, reconstruct_recording
    from hvdac.tasks.codec.weights.sources import load
    from hvdac.util.files import atomic

    targets: dict[Path, Path] = {}
    inputs = {source.resolve() for source in audio}
    for source in audio:
        target = out / f"{source.stem}.wav"
        if target in targets or target.resolve() in inputs:
            raise UserError(
                f"{target} would be written twice or over an input. Choose another --out."
            )
        targets[target] = source
    codec = ready(load(model, checkpoint), OneProcess(), device)
    for target, source in targets.items():
        samples, rate = read_whole(source)
        result = reconstruct_recording(codec, samples, rate)
        wav = io.BytesIO()
        soundfile.write(wav, result, rate, "FLOAT", format="WAV")  # neither clips nor rounds
        with atomic(target) as aside:
            aside.write_bytes(wav.getbuffer())
        say(f"Wrote {target}.")
