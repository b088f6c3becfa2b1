"""Turns the ways in which corpora name a language into Whisper's code for it."""

import re
from collections.abc import Mapping
from typing import Any

_COLUMNS = "language", "lang", "locale", "language_code", "lang_code", "source_lang"
# Other names of Whisper's languages, mostly those of ISO 639-2 and -3, each with Whisper's code.
_PAIRS = """
    afr af amh am ara ar arb ar asm as aze az azj az bak ba bel be ben bn bod bo bos bs bre br
    bul bg cat ca ces cs cmn zh cym cy dan da deu de ell el eng en est et eus eu fao fo fas fa
    fil tl fin fi fra fr glg gl guj gu hat ht hau ha heb he hin hi hrv hr hun hu hye hy ind id
    isl is ita it jav jw jpn ja jv jw kan kn kat ka kaz kk khm km kor ko lao lo lat la lav lv
    lin ln lit lt ltz lb mal ml mar mr mkd mk mlg mg mlt mt mon mn mri mi msa ms mya my nb no
    nep ne nld nl nno nn nob no nor no npi ne oci oc pan pa pes fa pol pl por pt pus ps ron ro
    rus ru san sa sin si slk sk slv sl sna sn snd sd som so spa es sqi sq srp sr sun su swa sw
    swe sv swh sw tam ta tat tt tel te tgk tg tgl tl tha th tuk tk tur tr ukr uk urd ur uzb uz
    vie vi yid yi yor yo zho zh
    als sq ekk et khk mn lvs lv pbt ps plt mg uzn uz ydd yi zsm ms iw he in id ji yi
    alb sq arm hy baq eu bur my chi zh cze cs dut nl fre fr geo ka ger de gre el ice is mac mk
    mao mi may ms per fa rum ro slo sk tib bo wel cy bangla bn farsi fa filipino tl
""".split()
_OTHER_CODES = dict(zip(_PAIRS[::2], _PAIRS[1::2], strict=True))


def stated_language(columns: Mapping[str, Any]) -> str | None:
    """Returns the language that a recording's columns state, as they spell it."""
    values = (columns.get(name) for name in _COLUMNS)
    return next((value for value in values if value and isinstance(value, str)), None)


def language_code(name: str) -> str | None:
    """Reads a name such as hi, hin, hi-IN, hin_Deva or Hindi. Returns None if Whisper lacks it."""
    from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

    whole = name.strip().lower()
    first = re.split(r"[^a-z]", whole)[0]
    known = {code: code for code in LANGUAGES} | TO_LANGUAGE_CODE | _OTHER_CODES
    return known.get(whole) or known.get(first)
