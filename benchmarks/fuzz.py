"""Feeds mutated input to hvdac's own parsers. Each must give a result or a message, and quickly.

It exits with 1 if anything else happens, and keeps one input for each such place in OUT.
"""

import argparse
import contextlib
import gzip
import io
import json
import random
import resource
import shutil
import signal
import sys
import tarfile
import tempfile
import traceback
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow.parquet
import soundfile

from hvdac import Store, UserError
from hvdac.config.loading import load_config
from hvdac.corpus.recipe import Recipe
from hvdac.extraction.extract import extract_here
from hvdac.util.settings import parse, read_yaml

SECONDS, MEMORY_BYTES = 10, 8 << 30  # for each input, and for the process
WORDS = [
    *b"null true NaN -1 0 1e999 1e-999 99999999999999999999 .inf .nan <<: !!set and in".split(),
    *b"[] {} [[ ]] {{ \" ' , : | \\ # & * ! ? - .. / ( ) = < \\ud800 \\u0000".split(),
    *b"\xff \xef\xbb\xbf \xe2\x80\xa8 \xc2\xb2 \0".split(),
    *(b"\t", b"\r", b"\n", b" ", b"9" * 5000, b"x" * 5000),
]


def examples(wav: bytes) -> dict[str, bytes]:
    """Returns a valid input of each kind, by its path. One in a folder is read by that folder."""
    row = {"audio_filepath": "a.wav", "text": "hi", "offset": 0.01, "duration": 0.05, "who": 1}
    source = {"type": "file", "channels": [0], "source": "a.wav"}
    recording = {"id": "a", "sources": [source], "sampling_rate": 8000, "duration": 0.1}
    supervision = {"id": "s", "recording_id": "a", "start": 0, "duration": 0.05, "text": "hi"}
    cut = {"id": "c", "start": 0, "duration": 0.1, "channel": 0, "type": "MonoCut"}
    cut |= {"supervisions": [supervision], "recording": recording}
    manifests = {
        "rows.jsonl": json.dumps(row) + "\n",
        "rows.json": json.dumps([row], indent=1),
        "speechbrain.json": json.dumps({"a": {"wav": "{root}/a.wav", "wrd": "hi"}}),
        "cuts.jsonl": json.dumps(cut) + "\n",
        "rows.csv": 'path,text,start,end\na.wav,"hi, you",0.01,0.05\n',
        "rows.tsv": "path\tsentence\tage\na.wav\thi\t20\n",
        "fairseq.tsv": ".\na.wav\t800\n",
        "metadata.csv": "a|Hi.|hi\n",
        "vits.txt": "a.wav|3|hi you\n",
        "list.txt": "a.wav\n",
        "wav.scp": "a a.wav\n",
    }
    texts = manifests | {f"found-{name}/{name}": text for name, text in manifests.items()}
    texts |= {
        "lhotse/recordings.jsonl": json.dumps(recording) + "\n",
        "lhotse/supervisions.jsonl": json.dumps(supervision) + "\n",
        "kaldi/wav.scp": "a a.wav\nb b.ark:2\n",
        "kaldi/segments": "s a 0.01 0.05 0\nt b 0 -1\n",
        "kaldi/text": "s hi you\n",
        "kaldi/utt2spk": "s ann\n",
        "librispeech/transcripts.txt": "a hi you\n",
        "sidecars/a.txt": "hi",
        "sidecars/a.json": '{"who": 1, "duration": 0.1}',
        "recipe.yaml": "sample_rate: 8000\nmel: 8\ngroups:\n  a: {sources: [a.wav], weight: 2}\n",
        "config.yaml": "base: tiny\nsteps: 10\nmodel: {encoder_rates: [2, 4, 5, 8]}\n"
        "loss:\n  mel: {weight: 15}\ndata: {seconds: 0.5, weights: {a: 1}}\nmax_time: 3600\n",
        "where": "duration >= 0.01 and who in (1, 'Ann Lee') and text != no",
        "set": "model.encoder_rates=[2, 4, 5, 8]",
    }
    binary = archives(wav) | {"b.wav": wav[:200], "kaldi/b.ark": b"b " + wav}
    return {name: text.encode() for name, text in texts.items()} | binary


def archives(wav: bytes) -> dict[str, bytes]:
    members = {"a.wav": wav, "a.txt": b"hi", "a.json": b'{"who": 1}'}
    zipped, tarred, parquet, arrow = (io.BytesIO() for _ in range(4))
    with zipfile.ZipFile(zipped, "w") as one, tarfile.open(mode="w", fileobj=tarred) as other:
        for name, data in members.items():
            one.writestr(name, data)
            member = tarfile.TarInfo(name)
            member.size = len(data)
            other.addfile(member, io.BytesIO(data))
    tar = tarred.getvalue().rstrip(b"\0")
    tar += bytes(-len(tar) % 512 + 1024)
    table = pyarrow.Table.from_pylist([{"audio": {"bytes": wav, "path": "a.wav"}, "text": "hi"}])
    pyarrow.parquet.write_table(table, parquet)
    with pyarrow.ipc.new_stream(arrow, table.schema) as writer:
        writer.write_table(table)
    others = {"all.zip": zipped, "all.parquet": parquet, "all.arrow": arrow}
    tars = {"all.tar": tar, "all.tar.gz": gzip.compress(tar, mtime=0)}
    return tars | {name: file.getvalue() for name, file in others.items()}


def mutated(data: bytes, choices: random.Random) -> bytes:
    for _ in range(choices.choice([1, 1, 2, 4])):
        start = choices.randrange(len(data) + 1)
        stop = start + choices.choice([0, 1, 1, 2, 4, 8, len(data)])
        if choices.random() < 0.3:  # a whole value, so that the syntax may survive
            while data[start - 1 : start].isalnum():
                start -= 1
            stop = start
            while data[stop : stop + 1].isalnum() or data[stop : stop + 1] == b".":
                stop += 1
        replacements = choices.choice(WORDS), choices.randbytes(1), b"", data[start:stop] * 2
        data = data[:start] + choices.choices(replacements, [5, 2, 1, 1])[0] + data[stop:]
    return data


def read(name: str, data: bytes) -> None:
    """Reads an input as the command would. An argument never holds NUL."""
    Path(name).write_bytes(data)
    argument = data.replace(b"\0", b"").decode(errors="surrogateescape")
    if name in ("config.yaml", "set"):
        load_config(*((name, ()) if name == "config.yaml" else ("tiny", (argument,))))
        return
    values = {"sample_rate": 8000, "groups": {"a": {"sources": [name.partition("/")[0]]}}}
    if name == "recipe.yaml":
        values = read_yaml(Path(name))
        if any(mark in data for mark in (b"/", b"..", b"~")):  # which could list the whole disk
            return
    elif name == "where":
        values |= {"groups": {"a": {"sources": ["whole.jsonl"]}}, "where": argument}
    shutil.rmtree("store", ignore_errors=True)
    Store(extract_here(Path("store"), parse(Recipe, values, name), Path())).close()


class TooSlow(BaseException):
    """Is not an `Exception`, so that no parser can take it for a fault of its input."""


def time_out(*_: object) -> None:
    raise TooSlow


def fuzz(count: int, seed: int, out: Path) -> Counter[str]:
    soundfile.write("a.wav", 0.3 * np.sin(np.arange(800)), 8000)
    inputs, choices = examples(Path("a.wav").read_bytes()), random.Random(seed)
    Path("whole.jsonl").write_bytes(inputs["rows.jsonl"])
    Path("wavs").symlink_to(".")  # where LJSpeech's table looks
    for path in (Path(name) for name in inputs if "/" in name):
        path.parent.mkdir(exist_ok=True)
        shutil.copy("a.wav", path.parent)
        path.write_bytes(inputs[str(path)])
    outcomes: Counter[str] = Counter()
    for name, whole in inputs.items():
        read(name, whole)
        for _ in range(count):
            data = mutated(whole, choices)
            signal.alarm(SECONDS)
            try:
                with contextlib.redirect_stderr(io.StringIO()):
                    read(name, data)
                outcome = "read"
            except UserError:
                outcome = "refused"
            except (Exception, TooSlow) as error:
                frames = traceback.extract_tb(error.__traceback__)
                last = [frame for frame in frames if "/hvdac/" in frame.filename][-1]
                outcome = f"{type(error).__name__}-{Path(last.filename).stem}-{last.lineno}"
                (out / f"{outcome}-{name.replace('/', '-')}").write_bytes(data)
            signal.alarm(0)
            outcomes[outcome] += 1
        Path(name).write_bytes(whole) if "/" in name else Path(name).unlink()
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--count", type=int, default=1000, help="The inputs of each kind.")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    out = args.out.resolve()
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGALRM, time_out)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        outcomes = fuzz(args.count, args.seed, out)
    print(json.dumps(outcomes))
    sys.exit(bool(outcomes.keys() - {"read", "refused"}))


if __name__ == "__main__":
    main()
