"""Pretrained models that listen: a speech recogniser, a speaker encoder and a quality predictor."""

import functools
import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import numpy as np
import soxr
import torch
import xxhash

from hvdac.scores.languages import language_code
from hvdac.scores.table import SCORES
from hvdac.scores.words import is_latin, plain_text
from hvdac.util.console import say
from hvdac.util.errors import UserError, first_line
from hvdac.util.files import cache_folder, fingerprint, write_json
from hvdac.util.hub import import_transformers, load_pretrained

T = TypeVar("T")

_RATE = 16000  # of all three
_MOST_TOKENS = 440  # Whisper's context, without its prompt


def remembered(
    judge: str | None, compute: Callable[[np.ndarray, int], T], samples: np.ndarray, rate: int
) -> T:
    """Returns what `compute` says of an original. A named `judge` has a cache on disk."""
    if judge is None:
        return compute(samples, rate)
    name = f"{xxhash.xxh3_128_hexdigest(samples.tobytes())}-{rate}.json"
    path = cache_folder() / "judges" / fingerprint(judge) / name
    with suppress(OSError, ValueError):
        cached: T = json.loads(path.read_bytes())
        return cached
    result = compute(samples, rate)
    with suppress(UserError):  # a cache that cannot be written only costs time
        write_json(path, result)
    return result


@contextmanager
def _loading(name: str) -> Iterator[Any]:
    """Yields transformers, and explains its failure to load a recogniser."""
    try:
        yield import_transformers()
    except (OSError, ValueError) as error:
        raise UserError(
            f"The recogniser {name} cannot be loaded ({first_line(error)}). Give --recogniser, or "
            "a run's `recogniser`, a Whisper or a CTC model, by its hub name or its folder."
        ) from error


def is_whisper(name: str) -> bool:
    with _loading(name) as transformers:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    return bool(config.model_type == "whisper")


class Transcriber:
    """A Whisper or a CTC model, such as wav2vec2, from the Hugging Face hub or a folder."""

    def __init__(self, name: str, device: torch.device) -> None:
        self._is_whisper = is_whisper(name)
        kind = "WhisperForConditionalGeneration" if self._is_whisper else "AutoModelForCTC"
        with _loading(name) as transformers:
            model = load_pretrained(getattr(transformers, kind), name)
            self._processor = transformers.AutoProcessor.from_pretrained(name)
        self._unknown: set[str] = set()  # the languages that have been warned of
        self._name, self._model = name, model.eval().to(device)
        # A folder may be trained further, so the cache goes by the weights and not by the name.
        weights = xxhash.xxh3_128()
        for parameter in model.parameters():
            weights.update(parameter.detach().flatten()[:1024].cpu().numpy().tobytes())
        self._identity = f"{weights.hexdigest()} {transformers.__version__}"

    def language_for(self, name: str | None, is_asked: bool) -> str | None:
        """Returns the code of a language that the user has asked for, or that a store states."""
        if name is None:
            return None
        code, languages = language_code(name), self._languages()
        if code is None and not self._is_whisper:  # a CTC model may know any language
            return name
        if code is None and not is_asked:
            if name not in self._unknown:
                self._unknown.add(name)
                say(
                    f"Warning: the store states the language {name!r}, which Whisper does not "
                    "know, so it guesses one. Give --language, or a --recogniser that knows it."
                )
            return None
        if code is None or (languages and code not in languages):
            raise UserError(
                f"The recogniser {self._name} does not know the language {name!r}. Give --language "
                "a code such as en or hi, or --recogniser a model that knows this language."
            )
        return code

    def _languages(self) -> set[str]:
        """Returns the codes of Whisper's languages. Those of a CTC model are unknown."""
        if not self._is_whisper:
            return set()
        settings = self._model.generation_config
        is_multilingual = getattr(settings, "is_multilingual", False)
        return {token.strip("<|>") for token in settings.lang_to_id} if is_multilingual else {"en"}

    def hear_original(
        self, samples: np.ndarray, rate: int, language: str | None
    ) -> tuple[str, str | None]:
        """Returns the words and their language, which Whisper detects if it is None."""
        judge = f"{self._identity} {language}"
        hear = functools.partial(self._hear, language=language)
        text, language = remembered(judge, hear, samples, rate)
        return text, language

    def hear(self, samples: np.ndarray, rate: int, original: str, language: str | None) -> str:
        """Returns the words of up to 30 seconds of audio, given what its original says."""
        # Twice the original's length ends the loops that Whisper falls into on noise.
        most = 16 + 2 * len(self._processor.tokenizer.tokenize(original))
        return self._hear(samples, rate, language, min(most, _MOST_TOKENS))[0]

    def letters(self, samples: np.ndarray, rate: int) -> np.ndarray:
        """Returns the number of the letter that a CTC model marks in each frame, or else -1."""

        @torch.no_grad()
        def likeliest(samples: np.ndarray, rate: int) -> list[int]:
            return list(self._model(**self._inputs(samples, rate)).logits[0].argmax(-1).tolist())

        found = np.array(remembered(f"{self._identity} frames", likeliest, samples, rate))
        tokenizer = self._processor.tokenizer
        blanks = [tokenizer.pad_token_id, getattr(tokenizer, "word_delimiter_token_id", -1)]
        return np.where(np.isin(found, blanks), -1, found)

    def _inputs(self, samples: np.ndarray, rate: int) -> Any:
        audio = soxr.resample(samples, rate, _RATE)
        audio = np.pad(audio, (0, max(_RATE // 10 - len(audio), 0)))
        inputs = self._processor.feature_extractor(audio, sampling_rate=_RATE, return_tensors="pt")
        return inputs.to(self._model.device)

    @torch.no_grad()
    def _hear(
        self, samples: np.ndarray, rate: int, language: str | None, most: int = _MOST_TOKENS
    ) -> tuple[str, str | None]:
        inputs, model = self._inputs(samples, rate), self._model
        if not self._is_whisper:
            return self._processor.batch_decode(model(**inputs).logits.argmax(-1))[0], language
        options: dict[str, Any] = {}
        if len(self._languages()) > 1:
            if language is None:
                token = int(model.detect_language(inputs.input_features)[0])
                language = self._processor.tokenizer.convert_ids_to_tokens(token).strip("<|>")
            options = {"language": f"<|{language}|>", "task": "transcribe"}
        tokens = model.generate(inputs.input_features, max_length=4 + most, **options)
        return self._processor.batch_decode(tokens, skip_special_tokens=True)[0], language

    def is_english(self, reference: str, language: str | None) -> bool:
        """Tells whether Whisper's English normaliser suits a text. It drops accents and marks."""
        if language is None and not self._is_whisper:  # go by the letters that the model can write
            letters = "".join(self._processor.tokenizer.get_vocab()) + reference
            return all(letter.isascii() for letter in letters if letter.isalpha())
        return language in (None, "en") and is_latin(reference)

    def normalised(self, text: str, language: str | None, is_english: bool) -> str:
        """Returns the text in the form in which its errors are counted."""
        if not is_english:
            return plain_text(text, language)
        text = text.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
        return " ".join(self._english_normaliser(text).split())

    @functools.cached_property
    def _english_normaliser(self) -> Any:
        from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

        spellings = getattr(self._processor.tokenizer, "english_spelling_normalizer", None)
        return EnglishTextNormalizer(spellings or {})


def speaker_similarity(fake: np.ndarray, real: np.ndarray, rate: int) -> float:
    """Returns the cosine between the two signals' speaker embeddings."""
    if len(real) < 0.4 * rate:
        return np.nan

    def embed(samples: np.ndarray, rate: int) -> list[float]:
        encoder, preprocess = _resemblyzer()
        audio = preprocess(soxr.resample(samples, rate, _RATE))  # levels it, and trims silences
        return [float(value) for value in encoder.embed_utterance(audio)]

    original = remembered(SCORES["speaker_similarity"].judge_name(), embed, real, rate)
    return float(np.dot(embed(fake, rate), original))


@functools.cache
def _resemblyzer() -> tuple[Any, Any]:
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore")  # it imports deprecated parts of SciPy and setuptools
        from resemblyzer import VoiceEncoder, preprocess_wav

        return VoiceEncoder("cpu", verbose=False), preprocess_wav


def dnsmos(samples: np.ndarray, rate: int) -> float:
    """Returns the overall opinion score, from 1 to 5, that DNSMOS predicts with no reference."""
    import speechmos.dnsmos

    if len(samples) < 0.4 * rate:
        return np.nan
    audio = soxr.resample(samples, rate, _RATE).clip(-1, 1)
    return float(speechmos.dnsmos.run(audio, _RATE)["ovrl_mos"])
