"""Writes the fixture of a new format version: python tests/stored/make.py vN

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

from support import HVDAC, MICRO, logged, run, saved, sets, spell, write_manifest  # noqa: E402

from hvdac import Store  # noqa: E402
from hvdac.engine import checkpoints  # noqa: E402

TEXTS = ["ab", "cad b", "da", "bc"]
OPTIONS = sets(phases__reconstruction=2, average=0.9, codebooks__revive_after=2)
CONFIGS = {
    "codec": [MICRO, *OPTIONS],
    "ctc": ["ctc", *sets(model__width=8, model__layers=1, batch_size=2)],
}


def main(folder):
    folder.mkdir()
    extract = [*HVDAC, "features", "extract", "--out=store", "--sample-rate=16000", "--mel=8"]
    sounds = [spell(text, seed) for seed, text in enumerate(TEXTS)]
    sounds[2] = np.stack([sounds[2], sounds[2][::-1]], axis=1)
    manifest = write_manifest("audio", TEXTS, sounds)
    lines = manifest.read_text().splitlines()
    rows = [json.dumps(json.loads(line) | {"speaker": f"00{n}"}) for n, line in enumerate(lines)]
    for count in (3, 4):
        manifest.write_text("\n".join(rows[:count]))
        run(*extract, manifest, "--channels=keep", "--append")
    expected = {}
    for task, config in CONFIGS.items():
        fixed = sets(steps=4, log_every=1, keep=1, device="cpu", precision="fp32")
        (folder / f"{task}.yaml").write_text(run(*HVDAC, "config", *config, *fixed))
        train = [*HVDAC, "train", folder / f"{task}.yaml", "--train=store", "--valid=store"]
        run(*train, "--out", task, "--steps", 2)
        for one in saved(task):
            checkpoint = checkpoints.read(one.path)
            for name, array in checkpoint.state.items():
                if name.startswith("discriminator/"):  # still untrained; repeats pack well
                    array[...] = np.resize(array.ravel()[:61], array.shape)
            checkpoints.write(one.path, checkpoint)
        shutil.copytree(task, f"{task}-resumed")
        run(*train, "--out", f"{task}-resumed")
        expected[task] = [line["loss"] for line in logged(f"{task}-resumed")]
    run(*HVDAC, "features", "tokenize", "codec", "store", "--out", "codes")
    expected["mel"] = Store("store").mel(1)[5].tolist()
    expected["codes"] = Store("codes").codes(1)[100].tolist()
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
    with tarfile.open(folder / "files.tar.xz", "w:xz") as archive:
        for name in ("store", "codes", *CONFIGS):
            archive.add(name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work, contextlib.chdir(work):
        main(HERE / sys.argv[1])
