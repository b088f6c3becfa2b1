"""No audio is both trained on and held out."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from support import MICRO, cli, voice, write

import hvdac
from hvdac import Store, UserError
from hvdac.store.index import notes_of
from hvdac.store.overlap import overlap


def clips(folder, seeds, seconds=0.2):
    for seed in seeds:
        write(f"{folder}/{seed}.wav", voice(seconds, seed=seed))


def extract(sources, out="c", **settings):
    return hvdac.extract(sources, out, sample_rate=16000, workers=1, **settings)


def sides():
    stores = Store("c"), Store("c-valid")
    return [{store.audio(n).tobytes() for n in range(len(store))} for store in stores]


def test_a_folder_that_is_given_within_another_is_on_one_side():
    clips("s/a", range(20))
    extract(["s", "s/a"], valid_fraction=0.4, strict=True)
    train, valid = sides()
    assert valid and not train & valid and len(train | valid) == 20
    assert {note.kind for note in notes_of(Store("c-valid"), "warnings")} == {"duplicate"}


@pytest.mark.parametrize("channels", ["mix", "keep"])
def test_an_append_of_renamed_files_moves_no_audio_across(channels):
    for seed in range(20):
        write(f"s/old/{seed}.wav", np.outer(voice(0.2, seed=seed), [1, 0.5]))
    extract("s", valid_fraction=0.4, channels=channels)
    before = sides()
    shutil.move("s/old", "s/new")
    extract("s", valid_fraction=0.4, channels=channels, append=True)
    assert sides() == before


def test_one_side_is_never_written_alone():
    clips("s", range(20))
    extract("s", valid_fraction=0.4)
    before = sides()
    with pytest.raises(UserError, match=r"c-valid was split from c.*--valid-fraction"):
        extract("s", overwrite=True)
    for settings in ({}, {"valid_fraction": 0.4}):
        with pytest.raises(UserError, match="is the validation side of"):
            extract("s", "c-valid", append=True, **settings)
    assert sides() == before


def test_overlap_is_found_by_the_samples_and_by_the_stretch_of_a_file():
    clips("a", range(4), seconds=1)
    clips("b", [7], seconds=1)
    shutil.copy("a/2.wav", "b/copy.wav")
    for folder in "ab":
        write(f"{folder}/silence.wav", np.zeros(4000))
    first = extract("a", "first")
    assert overlap(extract("b", "second"), first) == [(1, 2)]

    def cut(name, *stretches):
        rows = "".join(f"a/1.wav,{start},{end}\n" for start, end in stretches)
        Path(f"{name}.csv").write_text(f"path,start,end\n{rows}")
        return extract(f"{name}.csv", name)

    assert overlap(cut("later", (0.3, 0.7), (0.5, 1)), cut("earlier", (0, 0.5))) == [(0, 0)]


@pytest.mark.slow
def test_training_refuses_stores_that_partly_overlap_unless_that_is_meant(capsys):
    clips("a", range(3))
    clips("b", [2, 3])
    extract("a", "first"), extract("b", "second")
    train = "train", MICRO, "--train", "first", "--out", "run", "--steps"
    for flag in ("--valid", "--test"):
        said = cli(capsys, *train, 1, flag, "second", status=2).err
        assert "1 of the 2 recordings of second are in first too, such as 2.wav" in said
    cli(capsys, *train, 1, "--valid", "second", "--allow-overlap")
    assert "Resuming" in cli(capsys, *train, 2, "--valid", "second").err
