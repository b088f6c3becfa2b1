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
_APOSTROPHE = r"(?<=\p{Ll})'\p{Ll}"  # within a word; in scripts with no case it is a quote
# Letters that keyboards and code pages write in two ways.
_VARIANTS = str.maketrans("كيşţ\u02bc\u2019", "کیșț''")
_OPTIONAL_VOWELS = regex.compile(r"[\u0591-\u05c7\u064b-\u0652\u0670]")  # of Hebrew and Arabic


def plain_text(text: str, language: str | None = None) -> str:
    """Returns what is spoken: lower case, with no punctuation and no tags such as [noise].

    Vowel signs, tone marks and accents stay, since they tell words apart. Spaces beside a script
    that has none between words go, since they are the writer's choice.
    """
    text = unicodedata.normalize("NFKC", text).replace("İ", "i")
    if language in ("tr", "az"):
        text = text.replace("I", "\N{LATIN SMALL LETTER DOTLESS I}")
    text = regex.sub(r"[<\[][^>\]]*[>\]]", " ", text.lower().translate(_VARIANTS))
    text = regex.sub(rf"(?!{_APOSTROPHE})[\p{{P}}\p{{S}}\u200b]", " ", text)
    text = regex.sub(r"[\p{Default_Ignorable_Code_Point}\N{ARABIC TATWEEL}]", "", text)
    return str(regex.sub(rf"(?<={_UNSPACED}) | (?={_UNSPACED})", "", " ".join(text.split())))


def evenly_vowelled(reference: str, heard: str) -> tuple[str, str]:
    """Drops the vowel marks of Arabic and Hebrew, unless both texts are written with them.

    Plain text has a stray mark here and there, and vowelled text one on most letters.
    """
    if all(len(_OPTIONAL_VOWELS.findall(text)) > 0.2 * len(text) for text in (reference, heard)):
        return reference, heard
    return _OPTIONAL_VOWELS.sub("", reference), _OPTIONAL_VOWELS.sub("", heard)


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
