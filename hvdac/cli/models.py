"""Commands that use a trained codec."""

import io
from pathlib import Path

import click

from hvdac.cli.options import PATH
from hvdac.console import say
from hvdac.errors import UserError

_checkpoint = click.option(
    "--checkpoint",
    default="latest",
    show_default=True,
    help="Of a run: latest, best, a step, or a milestone's name.",
)


@click.command()
@click.argument("run", type=PATH)
@click.option("--out", required=True, type=PATH, help="The weights file to write.")
@click.option("--format", "kind", type=click.Choice(["dac"]), default="dac", show_default=True)
@_checkpoint
def export(run: Path, out: Path, kind: str, checkpoint: str) -> None:
    """Write a run's generator as weights that Descript's package loads."""
    from hvdac.tasks.codec import weights

    if out.is_dir():
        raise UserError(f"{out} is a folder. Give a file's name, such as {out / 'weights.pth'}.")
    weights.save_dac(weights.load(run, checkpoint), out)
    say(f"Wrote {out}.")


@click.command()
@click.argument("model", type=PATH)
@click.argument("audio", nargs=-1, required=True, type=PATH)
@click.option("--out", required=True, type=PATH, help="The folder for the WAV files.")
@_checkpoint
def reconstruct(model: Path, audio: tuple[Path, ...], out: Path, checkpoint: str) -> None:
    """Pass AUDIO files through MODEL, a run or a weights file.

    Each comes out as OUT/NAME.wav, with its own rate, channels, length and loudness.
    """
    import soundfile
    import torch

    from hvdac.data.decode import read_whole
    from hvdac.files import atomic
    from hvdac.tasks.codec import weights
    from hvdac.tasks.codec.inference import reconstruct_recording

    targets: dict[Path, Path] = {}
    for source in audio:
        target = out / f"{source.stem}.wav"
        if target in targets or any(target.resolve() == one.resolve() for one in audio):
            raise UserError(
                f"{target} would be written twice or over an input. Choose another --out."
            )
        targets[target] = source
    codec = weights.load(model, checkpoint).to("cuda" if torch.cuda.is_available() else "cpu")
    for target, source in targets.items():
        samples, rate = read_whole(source)
        result = reconstruct_recording(codec, samples, rate)
        wav = io.BytesIO()
        soundfile.write(wav, result, rate, "FLOAT", format="WAV")  # neither clips nor rounds
        with atomic(target) as aside:
            aside.write_bytes(wav.getbuffer())
        say(f"Wrote {target}.")
