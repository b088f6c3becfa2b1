"""`hvdac features tokenize` beside the package's `compress`, with a `dac-44khz` of random weights.

Each side loads the model, encodes every recording of STORE and writes the codes, in a process of
its own. `compress` gets the 5 s windows of the package's command line, which are quicker than its
default of 1 s, and audio that is already decoded.
"""

import argparse
import json
import sys
import tempfile
import warnings
from pathlib import Path

from extraction import measure


def compress(weights: Path, store: Path, out: Path) -> None:
    from audiotools import AudioSignal
    from dac import DAC

    from hvdac import Store

    model = DAC.load(weights).eval()
    with Store(store) as opened:
        for number in range(len(opened)):
            signal = AudioSignal(opened.audio(number), opened.sample_rate)
            model.compress(signal, win_duration=5.0).save(out / str(number))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path, help="at 44.1 kHz")
    parser.add_argument("--compress", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    if args.compress:
        return compress(args.compress, args.store, args.compress.parent)
    with tempfile.TemporaryDirectory() as work:
        weights = Path(work, "weights.pth")
        save = "import dac, sys; dac.DAC().save(sys.argv[1], package=False)"
        measure(sys.executable, "-W", "ignore", "-c", save, weights)
        stock = measure(sys.executable, __file__, args.store, "--compress", weights)
        tokenize = "features", "tokenize", weights, args.store, "--out", Path(work, "codes")
        ours = measure(sys.executable, "-m", "hvdac", *tokenize, "--device", "cpu")
    print(json.dumps({"stock": stock, "hvdac": ours, "ratio": stock["seconds"] / ours["seconds"]}))


if __name__ == "__main__":
    main()
