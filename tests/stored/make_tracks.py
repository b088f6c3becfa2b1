"""Adds tracks and what uses them to a fixture: python tests/stored/make_tracks.py vN

It has a distilled codec that streams, a new decoder of its tokens, their exports and a .hvc file.
A released fixture is never made again. All its audio is synthesised.
"""

import contextlib
import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))

from families import CAUSAL_SPECTRAL  # noqa: E402
from support import HVDAC, MICRO, losses, make_store, run, speech, write  # noqa: E402

import hvdac  # noqa: E402

SHORT = "steps=3", "keep=1", "log_every=1", "batch_size=2", "phases.reconstruction=null"
SHORT += "device=cpu", "precision=fp32", "compile=false", "data.seconds=0.2"
SIZES = "model={width: 8, hop_width: 8, decoder_blocks: 1, hop_blocks: 1, mel_bands: 16}"
DISTILLED = "model.split_quantizer=true", "loss.distillation={weight: 1, width: 8}"
RUNS = {  # each one's config and --init
    "stream": ([MICRO, *CAUSAL_SPECTRAL, *DISTILLED], None),
    "decoder": (["decoder-new", SIZES, "score=mel_distance"], "stream.safetensors"),
}


def main(folder):
    for number in range(2):
        write(f"in/{number}.wav", speech(0.5, number))
    store, expected = hvdac.Store(make_store("store", "in")), {}

    def peaks(number):
        return np.abs(store.audio(number)).reshape(-1, 4, 80).max(2)

    hvdac.add_track("store", "teacher", peaks, hop=320)
    for name, ((base, *changes), init) in RUNS.items():
        if init:
            hvdac.tokenize(init, "store", track="codes").close()
        flags = (f"--set={change}" for change in (*SHORT, *changes))
        Path(f"{name}.yaml").write_text(run(*HVDAC, "config", base, *flags))
        hvdac.train(f"{name}.yaml", init=init, train="store", out=name, steps=1)
        shutil.copytree(name, "resumed")
        hvdac.train(f"{name}.yaml", init=init, train="store", out="resumed")
        codec = hvdac.load(hvdac.export(name, f"{name}.safetensors"))
        if not init:
            Path("speech.hvc").write_bytes(codec.encode(speech(0.3), 16000).to_bytes())
        audio = codec.decode(codec.from_bytes(Path("speech.hvc").read_bytes()))
        expected[name] = {"init": init, "losses": losses("resumed")}
        expected[name]["audio"] = audio[500:508].tolist()
        shutil.rmtree("resumed")
    Path("tracks.json").write_text(json.dumps({"runs": expected, "peaks": peaks(1).tolist()}))
    shutil.rmtree("in")
    with tarfile.open(folder / "tracks.tar.xz", "w:xz") as archive:
        for path in sorted({*Path().iterdir()} - {*Path().glob("job-*.log")}):
            archive.add(path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work, contextlib.chdir(work):
        main(HERE / sys.argv[1])
