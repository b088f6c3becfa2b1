"""The table of scores. It imports none of them, so that `--help` can read it at once."""

import importlib.metadata
import pkgutil
from collections.abc import Callable
from typing import Any, Literal, NamedTuple


class Score(NamedTuple):
    """A function of this folder, as "module:name", and what else there is to know of it.

    By its `kind`, the function returns a float, or NaN if it cannot score, from these arguments:
    mono (fake, real, rate); stereo (fake, real, rate); or, with no reference, mono (samples, rate).
    The scores of words come from a recogniser, and have no function. Those of tokens take a whole
    corpus, as `tokens.py` describes.
    """

    function: str
    kind: Literal["paired", "stereo", "no reference", "words", "tokens"] = "paired"
    lower_is_better: bool = False
    is_default: bool = False
    floor: float | None = None  # for output that is all zeros, which would drop out of the mean
    needs: tuple[str, str] | None = None  # an extra: its module, and what pip installs for it
    judge: tuple[str, str] | None = None  # a pretrained model in that extra: its role and name
    needs_labels: bool = False  # for a score of tokens
    adds_up: bool = False  # over the codebooks; otherwise a codec's score is its first codebook's

    def load(self) -> Callable[..., Any]:
        found: Callable[..., Any] = pkgutil.resolve_name(f"hvdac.scores.{self.function}")
        return found

    def judge_name(self) -> str:
        """Returns the pretrained model's name and version, which its scores depend on."""
        assert self.judge and self.needs
        return f"{self.judge[1]} {importlib.metadata.version(self.needs[0])}"


_VISQOL = "visqol", "'visqol-python[accel]'"
_WORDS = Score("", "words", lower_is_better=True, needs=("transformers", "'transformers>=5'"))
SCORES = {
    "mel_distance": Score("signals:mel_distance", lower_is_better=True, is_default=True),
    "stft_distance": Score("signals:stft_distance", lower_is_better=True, is_default=True),
    "si_sdr": Score("signals:si_sdr", is_default=True, floor=-60.0),
    "stoi": Score("signals:stoi", is_default=True),
    "pesq": Score("signals:pesq", is_default=True, floor=1.0, needs=("pesq", "pesq")),
    "visqol": Score("signals:visqol", is_default=True, floor=1.0, needs=_VISQOL),
    "visqol_speech": Score("signals:visqol_speech", floor=1.0, needs=_VISQOL),
    "speaker_similarity": Score(
        "judges:speaker_similarity",
        floor=0.0,
        needs=("resemblyzer", "resemblyzer"),
        judge=("speaker_encoder", "Resemblyzer"),
    ),
    "dnsmos": Score(
        "judges:dnsmos",
        "no reference",
        needs=("speechmos", "speechmos onnxruntime"),
        judge=("quality_predictor", "DNSMOS P.835 of speechmos"),
    ),
    "wer": _WORDS,
    "cer": _WORDS,
    "stereo_error": Score("signals:stereo_error", "stereo", lower_is_better=True, is_default=True),
    "pnmi": Score("tokens:pnmi", "tokens", needs_labels=True),
    "token_bits": Score("tokens:token_bits", "tokens", lower_is_better=True, adds_up=True),
}
OF_TOKENS = [name for name, score in SCORES.items() if score.kind == "tokens"]
ERROR_RATES = [name for name, score in SCORES.items() if score.kind == "words"]
DEFAULT_RECOGNISER = "openai/whisper-small"
DEFAULT_LABELLER = "facebook/wav2vec2-base-960h"


def need_stereo(names: list[str]) -> bool:
    return any(SCORES[name].kind == "stereo" for name in names)
