"""Adds the files of DAC's descendants to a fixture: python tests/stored/make_families.py vN

Each has a config, a run that Muon has begun to train, an exported model and a token store.
A released fixture is never made again. All its audio is synthesised.
"""

import contextlib
import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))

from families import OPTIONS, make_stereo_store  # noqa: E402
from support import HVDAC, LIGHT, MICRO, losses, run  # noqa: E402

import hvdac  # noqa: E402
from hvdac.formats.load import load_weights  # noqa: E402

RECIPE = *LIGHT, "optimizer={type: muon, schedule: cosine}", "keep=1", "steps=3"
MODELS = OPTIONS | {
    # Without attention, whose least width would make the file large.
    "snac": ["model={type: rvq, depthwise: true, noise: true, codebook_strides: [4, 2, 1]}"],
    "spectral": [
        "model={type: spectral, sample_rate: 16000, stft_hop: 64, mel_bands: 8, width: 8,"
        " encoder_blocks: 1, decoder_blocks: 1, n_codebooks: 2, codebook_size: 16}"
    ],
}


def main(folder):
    store, expected = make_stereo_store("."), {}
    for name, changes in MODELS.items():
        config = Path(name, "config.yaml")
        config.parent.mkdir()
        flags = (f"--set={change}" for change in (*RECIPE, *changes))
        config.write_text(run(*HVDAC, "config", MICRO, *flags))
        hvdac.train(config, train=store, out=f"{name}/run", steps=1)
        shutil.copytree(f"{name}/run", f"{name}-resumed")
        hvdac.train(config, train=store, out=f"{name}-resumed")
        hvdac.export(f"{name}/run", f"{name}/model.safetensors")
        codes = hvdac.tokenize(f"{name}/run", store, f"{name}/codes").codes(0)
        audio = hvdac.load(f"{name}/run").decode(codes).ravel()
        expected[name] = {"losses": losses(f"{name}-resumed"), "audio": audio[500:508].tolist()}
        weights = load_weights(f"{name}/model.safetensors")
        expected[name]["digests"] = [weights.digest(), weights.encoder_digest()]
    Path("families.json").write_text(json.dumps(expected))
    with tarfile.open(folder / "families.tar.xz", "w:xz") as archive:
        for name in ("store", "families.json", *MODELS):
            archive.add(name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work, contextlib.chdir(work):
        main(HERE / sys.argv[1])
