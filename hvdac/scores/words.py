"""Counts word and character errors, in any script."""

import unicodedata

import jiwer
import regex

# A character of a script that puts no spaces between its words.
_UNSPACED = (
    r"[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
    r"\p{Javanese}\p{Balinese}\p{Yi}\p{Tai_Tham}\p{New_Tai_Lue}\p{Tai_Le}\p{Tai_Viet}]"
)
_WORD = regex.compile(rf"{_UNSPACED}\p{{M}}*|(?:\p{{M}}|(?!{_UNSPACED})\S)+")


def plain_text(text: str, language: str | None = None) -> str:
    """Returns what is spoken: lower case, with no punctuation or remarks in brackets.

    Vowel signs, tone marks and accents stay, since they tell words apart. Spaces beside a script
    that has none between words go, since they are the writer's choice.
    """
    text = unicodedata.normalize("NFKC", text).replace("İ", "i")
    if language in ("tr", "az"):
        text = text.replace("I", "\N{LATIN SMALL LETTER DOTLESS I}")
    text = regex.sub(r"[<\[][^>\]]*[>\]]|\([^)]*\)", " ", text.lower())
    text = regex.sub(r"[\p{P}\p{S}\u200b]", " ", text)
    text = regex.sub(r"[\p{Default_Ignorable_Code_Point}\N{ARABIC TATWEEL}]", "", text)
    return str(regex.sub(rf"(?<={_UNSPACED}) | (?={_UNSPACED})", "", " ".join(text.split())))


def is_latin(text: str) -> bool:
    """Tells whether all of a text's letters are of the Latin script."""
    return not regex.search(r"(?![\p{Latin}\p{Common}])\p{L}", text)


def count_errors(reference: str, heard: str) -> dict[str, tuple[int, int]]:
    """Returns the number of edits and the reference's length, for `cer` and for `wer`.

    In a script with no spaces between words, each character with its marks counts as a word.
    """
    wanted, found = (" ".join(_WORD.findall(text)) for text in (reference, heard))
    aligned: dict[str, jiwer.CharacterOutput | jiwer.WordOutput] = {
        "cer": jiwer.process_characters(reference, heard),
        "wer": jiwer.process_words(wanted, found),
    }
    return {
        name: (one.substitutions + one.deletions + one.insertions, len(one.references[0]))
        for name, one in aligned.items()
    }
