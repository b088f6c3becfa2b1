"""Counts word and character errors."""

import jiwer


def count_errors(reference: str, heard: str) -> dict[str, tuple[int, int]]:
    """Returns the number of edits and the reference's length, for `cer` and for `wer`."""
    aligned: dict[str, jiwer.CharacterOutput | jiwer.WordOutput] = {
        "cer": jiwer.process_characters(reference, heard),
        "wer": jiwer.process_words(reference, heard),
    }
    return {
        name: (one.substitutions + one.deletions + one.insertions, len(one.references[0]))
        for name, one in aligned.items()
    }
