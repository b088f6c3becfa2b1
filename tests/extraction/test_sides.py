"""No audio is both trained on and held out."""

import itertools
import os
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
    assert {note.kind for note in notes_of(Store("c"), "warnings")} == {"duplicate"}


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


def spoken(speakers, each=3):
    clips("s", range(speakers * each), seconds=0.02)
    rows = "".join(f"{n}.wav,p{n % speakers}\n" for n in range(speakers * each))
    Path("s/metadata.csv").write_text(f"file_name,speaker_id\n{rows}")


@pytest.mark.parametrize(
    ("speakers", "by"), [(5, "speaker"), (12, "speaker"), (2, "source recording")]
)
def test_the_split_is_by_speaker_where_that_comes_near_the_fraction(speakers, by, capsys):
    spoken(speakers, 60 // speakers)
    train, valid = extract("s", valid_fraction=0.2), Store("c-valid")
    assert f"The validation split is by {by}." in capsys.readouterr().err
    assert set(train.column("speaker_id")).isdisjoint(valid.column("speaker_id")) == (
        by == "speaker"
    )
    assert 8 <= len(valid) <= 18 and len(train) + len(valid) == 60


def test_an_append_keeps_the_split_that_the_store_has():
    spoken(2, 10)
    extract("s", valid_fraction=0.3)
    for n in range(20, 60):
        write(f"t/{n}.wav", voice(0.02, seed=n))
        Path(f"t/{n}.json").write_text(f'{{"speaker": {n % 10}}}')
    train = extract("t", valid_fraction=0.3, append=True)
    assert train.header["request"]["split"]["by"] == "recording" and len(set.union(*sides())) == 60


@pytest.mark.parametrize("channels", ["AB", "AA"])
def test_training_accepts_a_split_of_speakers_who_talk_at_once(channels):
    """On two channels nothing is shared. On one, the training side leaves those turns out."""
    for n in range(5):
        write(f"{n}.wav", np.stack([voice(1, seed=n), voice(1, pitch=300, seed=9 + n)], 1))
    turns = [(f"{n}{k}", n, 0.3 * k, channels[k]) for n in range(5) for k in range(2)]
    Path("wav.scp").write_text("".join(f"r{n} {n}.wav\n" for n in range(5)))
    Path("segments").write_text("".join(f"{u} r{n} {at} {at + 0.6} {c}\n" for u, n, at, c in turns))
    Path("utt2spk").write_text("".join(f"{turn[0]} {turn[0]}\n" for turn in turns))
    train, valid = extract("wav.scp", valid_fraction=0.1), Store("c-valid")
    assert not overlap(valid, train) and (len(valid), len(train)) == (
        1,
        9 if "B" in channels else 8,
    )


def test_a_corpus_in_two_formats_can_be_split():
    for seed in range(20):
        for suffix in ("wav", "flac"):
            write(f"s/{seed}.{suffix}", np.round(voice(0.05, seed=seed) * 128) / 128)
    extract("s", valid_fraction=0.2)
    train, valid = sides()
    assert valid and not train & valid and len(train | valid) == 20


def test_cuts_of_a_copied_file_stay_on_the_side_of_its_whole():
    clips("whole", range(12), 1)
    shutil.copytree("whole", "cut")
    rows = "".join(f"{path.name},0.2,0.7\n" for path in sorted(Path("cut").iterdir()))
    Path("cut/metadata.csv").write_text(f"file_name,start,end\n{rows}")
    apart = [hvdac.extract(name, f"{name}-alone", sample_rate=16000) for name in ("whole", "cut")]
    assert len(overlap(*apart)) == 12
    os.rename("cut", "deep"), os.mkdir("cut"), os.rename("deep", "cut/deep")
    extract(["whole", "cut"], valid_fraction=0.3)
    train, valid = ({Path(x).name for x in Store(name).column("path")} for name in ("c", "c-valid"))
    assert len(train | valid) == 12 and not train & valid


def test_turns_that_overlap_and_microphones_of_one_take_are_not_parted():
    rows = ["file_name,start,end,speaker"]
    for take, mic in itertools.product(range(10), (1, 2)):
        write(f"in/{take}_mic{mic}.wav", voice(3, seed=2 * take + mic))
        rows += [f"{take}_mic{mic}.wav,{n / 2},{n / 2 + 0.8},s{n}" for n in range(5)]
    Path("in/metadata.csv").write_text("\n".join(rows))
    extract("in", valid_fraction=0.3)
    train, valid = (
        [Path(x).name[0] for x in Store(name).column("path")] for name in ("c", "c-valid")
    )
    assert len(train + valid) == 100 and not set(train) & set(valid)


def test_a_refused_overwrite_leaves_both_sides_as_they_were():
    clips("a", range(10))
    extract("a", valid_fraction=0.25)
    before = sides()
    for number in range(20):
        write(f"b/{number}.wav", voice(0.2, seed=99))
    with pytest.raises(UserError, match="No recording is left for c"):
        extract("b", valid_fraction=0.25, overwrite=True)
    assert sides() == before
