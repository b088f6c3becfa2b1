"""The commands that use a trained codec."""

import json
from pathlib import Path
from typing import Any

import click

from hvdac.cli.options import (
    COUNT,
    PATH,
    as_json,
    checkpoint,
    device,
    model_options,
    overwrite,
    trust,
)
from hvdac.formats.table import WRITTEN
from hvdac.report.costs import fact_rows

_codebooks = click.option(
    "--codebooks", type=COUNT, help="Decode from only the first so many codebooks.  [default: all]"
)


@click.command()
@click.argument("model")
@click.argument("store", type=PATH)
@click.option("--out", type=PATH, help="The folder of a token store, which holds the codes alone.")
@click.option("--track", metavar="NAME", help="Add the codes to STORE, as a track of this name.")
@click.option("--codebooks", type=COUNT, help="Keep only the first so many.  [default: all]")
@click.option(
    "--keep-level", is_flag=True, help="Do not set recordings to the codec's loudness first."
)
@click.option(
    "--overwrite", is_flag=True, help="Replace the codes of another model or other audio."
)
@model_options
def tokenize(**arguments: Any) -> None:
    """Write the codes that MODEL gives STORE's recordings, as a token store or as a track.

    MODEL is a run, or anything else that `train --init` takes. Under mpirun the work is spread
    over the ranks. If the command is killed, running it again carries on.
    """
    from hvdac.workflows.tokenize import tokenize as tokenize_store

    tokenize_store(**arguments).close()


@click.command()
@click.argument("model")
@click.argument("store", type=PATH)
@click.option("--track", required=True, metavar="NAME", help="The name of the track to add.")
@click.option("--layer", type=int, help="0 is the first layer's input.  [default: the last]")
@click.option("--loudness", default=-16.0, show_default=True, help="The LUFS to set recordings to.")
@click.option("--keep-level", is_flag=True, help="Leave each recording at its own level instead.")
@click.option("--overwrite", is_flag=True, help="Replace a track that was made in another way.")
@device
def embed(**arguments: Any) -> None:
    """Add the hidden states that MODEL gives STORE's recordings, as a track.

    MODEL is Whisper or of the wav2vec2 family, as a hub name or a folder. Under mpirun the work is
    spread over the ranks. If the command is killed, running it again carries on.
    """
    from hvdac.workflows.embed import embed as embed_store

    embed_store(**arguments).close()


@click.command()
@click.argument("model")
@checkpoint
@trust
@as_json
def info(as_json: bool, **arguments: Any) -> None:
    """Show MODEL's rates, codebooks, bitrate, latency, parameters and arithmetic.

    MODEL is a run, or anything else that `train --init` takes.
    """
    from hvdac.workflows.load import info as facts_of

    facts = facts_of(**arguments)
    lines = (f"{label:<19}{value}" for label, value in fact_rows(facts))
    click.echo(json.dumps(facts) if as_json else "\n".join(lines))


@click.command()
@click.argument("model", metavar="RUN")
@click.option("--out", required=True, type=PATH, help="The file or folder to write.")
@click.option(
    "--format",
    type=click.Choice(WRITTEN),
    help="The library that is to read it.  [default: hvdac for a .safetensors file, and otherwise "
    "that of the model's family]",
)
@click.option(
    "--sample-rate", type=COUNT, help="The rate of weights whose file states none, in Hz."
)
@click.option("--original", metavar="MODEL", help="Where a new decoder's original codec is now.")
@overwrite
@checkpoint
@trust
def export(**arguments: Any) -> None:
    """Write a run's codec for its family's own library, or as one file for hvdac.load.

    That library loads and runs the result before it is put in place. RUN may also be anything
    else that `train --init` takes, which is then converted.
    """
    from hvdac.workflows.export import export as export_model

    export_model(**arguments)


@click.command()
@click.argument("model")
@click.argument("audio", nargs=-1, required=True, type=PATH)
@click.option("--out", required=True, type=PATH, help="The folder for the WAV files.")
@_codebooks
@overwrite
@model_options
def reconstruct(audio: tuple[Path, ...], **arguments: Any) -> None:
    """Encode and decode AUDIO files or folders with MODEL.

    MODEL is a run, or anything else that `train --init` takes. Each file comes out as
    OUT/NAME.wav, with its own sample rate, channels, length and loudness.
    """
    from hvdac.workflows.files import RECONSTRUCT, convert_files

    convert_files(RECONSTRUCT, sources=audio, **arguments)


@click.command()
@click.argument("model")
@click.argument("audio", nargs=-1, required=True, type=PATH)
@click.option("--out", required=True, type=PATH, help="The folder for the .hvc files.")
@click.option("--codebooks", type=COUNT, help="Keep only the first so many.  [default: all]")
@overwrite
@model_options
def encode(audio: tuple[Path, ...], **arguments: Any) -> None:
    """Compress AUDIO files or folders with MODEL.

    MODEL is a run, or anything else that `train --init` takes. Each file comes out as
    OUT/NAME.hvc, which `hvdac decode` reads.
    """
    from hvdac.workflows.files import ENCODE, convert_files

    convert_files(ENCODE, sources=audio, **arguments)


@click.command()
@click.argument("model")
@click.argument("codes", nargs=-1, required=True, type=PATH)
@click.option("--out", required=True, type=PATH, help="The folder for the WAV files.")
@_codebooks
@overwrite
@model_options
def decode(codes: tuple[Path, ...], **arguments: Any) -> None:
    """Turn CODES back into audio with MODEL: .hvc files, folders of them, or one token store.

    MODEL is the codec that made the codes, or another decoder of its tokens. Each recording comes
    out as OUT/NAME.wav or OUT/ID.wav, at its original length and level.
    """
    from hvdac.workflows.decode import decode as decode_store
    from hvdac.workflows.decode import is_store
    from hvdac.workflows.files import DECODE, convert_files

    if len(codes) == 1 and is_store(codes[0]):
        decode_store(codes=codes[0], **arguments)
    else:
        convert_files(DECODE, sources=codes, **arguments)
