"""A random corpus, in any layout and any container, gives each recording its own audio and labels.

Each writer lays its files out as that toolkit's own code does.
"""

import csv
import io
import json
import random
import tarfile
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import soundfile

from hvdac import Store, extract
from hvdac.store.overlap import overlap

RATE = 8000


class Said(NamedTuple):
    number: int
    name: str
    speaker: str
    text: str
    samples: np.ndarray


def utterance(number, choices):
    noise = np.random.default_rng(number).integers(-9000, 9000, 800 * choices.randint(2, 4))
    words = " ".join(choices.choices(["so", "été", '"yes",', "你好", "it's"], k=2))
    speaker = str(10 + choices.randrange(6))
    return Said(
        number, f"{speaker}-7-{number}", speaker, f"{number} {words} end", noise.astype(np.int16)
    )


def audio(*said, kind="WAV"):
    data = io.BytesIO()
    soundfile.write(data, np.concatenate([one.samples for one in said]), RATE, format=kind)
    return data.getvalue()


def lines(rows):
    return "".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows).encode()


def table(*rows):
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode()


def tar(files, mode="w"):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode=mode) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return data.getvalue()


def zipped(files):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


def clips(said, pattern, kind="WAV"):
    return {pattern.format(**one._asdict()): audio(one, kind=kind) for one in said}


def talks(said):
    """Returns files of two utterances each, and each utterance's file, start and end in samples."""
    pairs = [said[at : at + 2] for at in range(0, len(said), 2)]
    spans = []
    for pair in pairs:
        ends = np.cumsum([0, *(len(one.samples) for one in pair)]).tolist()
        spans += [(one, f"talk{pair[0].number}", *ends[n : n + 2]) for n, one in enumerate(pair)]
    return {f"audio/talk{pair[0].number}.wav": audio(*pair) for pair in pairs}, spans


def webdataset(said):
    labels = {f"{x.name}.json": lines([{"text": x.text, "speaker": x.speaker}]) for x in said}
    return clips(said, "{name}.flac", "FLAC") | labels


def vctk(said):
    texts = {f"txt/p{x.speaker}/{x.name}.txt": lines([x.text]) for x in said}
    return clips(said, "wav48/p{speaker}/{name}_mic1.flac", "FLAC") | texts


def libritts(said):
    texts = {f"{x.speaker}/{x.name}.normalized.txt": x.text.encode() for x in said}
    return clips(said, "{speaker}/{name}.wav") | texts


def hugging_face(said):
    rows = ((f"data/{x.name}.wav", x.text, x.speaker) for x in said)
    return clips(said, "data/{name}.wav") | {
        "metadata.csv": table(("file_name", "text", "speaker"), *rows)
    }


def ljspeech(said):
    rows = lines(f"{x.name}|{x.text.upper()}|{x.text}" for x in said)
    return clips(said, "wavs/{name}.wav") | {"metadata.csv": rows}


def librispeech(said):
    files = clips(said, "{speaker}/7/{name}.flac", "FLAC")
    for who in {x.speaker for x in said}:
        own = (f"{x.name} {x.text}" for x in said if x.speaker == who)
        files[f"{who}/7/{who}-7.trans.txt"] = lines(own)
    return files


def mls(said):
    rows = lines(f"{x.speaker}_7_{x.number}\t{x.text}" for x in said)
    files = clips(said, "audio/{speaker}/7/{speaker}_7_{number}.flac", "FLAC")
    return files | {"transcripts.txt": rows}


def common_voice(said):
    rows = ["client_id\tpath\tsentence", *(f"{x.speaker}\t{x.name}.wav\t{x.text}" for x in said)]
    return clips(said, "clips/{name}.wav") | {
        "validated.tsv": lines(rows),
        "train.tsv": lines(rows[:3]),
    }


def fairseq(said):
    rows = ["/gone/corpus/audio", *(f"{x.name}.wav\t{len(x.samples)}" for x in said)]
    return clips(said, "audio/{name}.wav") | {
        "train.tsv": lines(rows),
        "train.wrd": lines(x.text for x in said),
    }


def wenet(said):
    rows = ({"key": x.name, "wav": f"/gone/corpus/wav/{x.name}.wav", "txt": x.text} for x in said)
    return clips(said, "wav/{name}.wav") | {"data.list": lines(rows)}


def speechbrain(said):
    files, spans = talks(said)
    rows = {
        x.name: {"wav": {"file": f"{{data_root}}/audio/{talk}.wav", "start": start, "stop": stop}}
        | {"words": x.text, "spk_id": x.speaker}
        for x, talk, start, stop in spans
    }
    return files | {"train.json": json.dumps(rows, indent=2).encode()}


def kaldi_labels(said):
    return {
        "text": lines(f"{x.name} {x.text}" for x in said),
        "utt2spk": lines(f"{x.name} {x.speaker}" for x in said),
        "utt2dur": lines(f"{x.name} {len(x.samples) / RATE}" for x in said),
    }


def kaldi(said):
    files, spans = talks(said)
    segments = (f"{x.name} {talk} {start / RATE} {stop / RATE}" for x, talk, start, stop in spans)
    scp = lines(f"{Path(name).stem} {name}" for name in files)
    return files | kaldi_labels(said) | {"wav.scp": scp, "segments": lines(segments)}


def espnet(said):
    """Kaldi writes a WAV file as it is, and kaldiio any other after its size."""
    ark, rows = b"", []
    for one in said:
        ark += f"{one.name} ".encode()
        rows.append(f"{one.name} data_wav.ark:{len(ark)}")
        flac = audio(one, kind="FLAC")
        ark += audio(one) if one.number % 2 else b"AUDIO\2" + len(flac).to_bytes(2, "little") + flac
    return kaldi_labels(said) | {"wav.scp": lines(rows), "data_wav.ark": ark}


def lhotse(said):
    files, spans = talks(said)
    sources = {Path(x).stem: [{"type": "file", "channels": [0], "source": x}] for x in files}
    recordings = (
        {"id": key, "sources": one, "sampling_rate": RATE} for key, one in sources.items()
    )
    supervisions = (
        {
            "id": x.name,
            "recording_id": talk,
            "start": start / RATE,
            "duration": (stop - start) / RATE,
        }
        | {"channel": 0, "text": x.text, "speaker": x.speaker}
        for x, talk, start, stop in spans
    )
    return files | {
        "recordings.jsonl": lines(recordings),
        "supervisions.jsonl": lines(supervisions),
    }


def nemo_tars(said, sharded=True):
    files, spans = talks(said)
    packed, every = {}, []
    for shard, (path, content) in enumerate(files.items()):
        stem, rows = path.replace("/", "_").removesuffix(".wav"), []
        for n, (x, _, start, stop) in enumerate(spans[2 * shard : 2 * shard + 2]):
            name = f"{stem}-sub{n}.wav" if n else f"{stem}.wav"
            times = {"offset": start / RATE, "duration": (stop - start) / RATE}
            rows.append({"audio_filepath": name, "text": x.text, "shard_id": shard} | times)
        packed[f"audio_{shard}.tar"] = tar({f"{stem}.wav": content})
        packed |= {f"sharded_manifests/manifest_{shard}.json": lines(rows)} if sharded else {}
        every += rows
    return packed | {"tarred_audio_manifest.json": lines(every), "metadata.yaml": b"version: 0"}


def older_nemo_tars(said):
    return nemo_tars(said, sharded=False)


def parquet(said):
    rows = [
        {
            "audio": {"bytes": audio(x), "path": f"{x.name}.wav"},
            "text": x.text,
            "speaker": x.speaker,
        }
        for x in said
    ]
    data = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data, row_group_size=5)
    return {"data/train.parquet": data.getvalue()}


WITH_SPEAKERS = [webdataset, hugging_face, librispeech, mls, common_voice, speechbrain, kaldi]
WITH_SPEAKERS += [espnet, lhotse, parquet]
WRITERS = [*WITH_SPEAKERS, vctk, libritts, ljspeech, fairseq, wenet, nemo_tars, older_nemo_tars]
CONTAINERS = {".tar": tar, ".tar.gz": lambda files: tar(files, "w:gz"), ".zip": zipped}


def saved(files, folder, suffix, choices):
    """Writes `files` as a folder, or as an archive with its members in any order."""
    if not suffix:
        for name, content in files.items():
            Path(folder, "corpus", name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, "corpus", name).write_bytes(content)
    else:
        top = choices.choice(["", "corpus/", "./"])
        members = choices.sample([(top + x, files[x]) for x in sorted(files)], len(files))
        Path(folder).mkdir(exist_ok=True)
        Path(folder, f"corpus{suffix}").write_bytes(CONTAINERS[suffix](dict(members)))
    return f"{folder}/corpus{suffix}"


def numbers_in(store, said, writer):
    """Checks that each recording has its own samples, text and speaker."""
    numbers = [int(text.split()[0]) for text in store.column("text")]
    for row, one in enumerate(said[number] for number in numbers):
        np.testing.assert_array_equal(store.audio(row) * 32768, one.samples)
        assert store.recording(row).text == one.text
        assert writer not in WITH_SPEAKERS or one.speaker in store.metadata(row).values()
    return numbers


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("writer", WRITERS, ids=lambda writer: writer.__name__)
def test_any_corpus(writer, seed):
    choices = random.Random(f"{writer.__name__} {seed}")
    said = [utterance(number, choices) for number in range(24)]
    settings = {"sample_rate": RATE, "workers": 1, "strict": True}
    settings |= {"time_unit": "samples"} if writer is speechbrain else {}

    # A folder and an archive give the same store, under any cap.
    files, suffix = writer(said[:12]), choices.choice(list(CONTAINERS))
    cap = choices.choice([{}, {"limit": choices.randint(1, 11)}, {"max_hours": 1.5 / 3600}])
    stores = [
        extract(saved(files, f"as{one}", one, choices), f"store{one}", **settings, **cap)
        for one in ("", suffix)
    ]
    found = [numbers_in(store, said, writer) for store in stores]
    assert found[0] == found[1] and stores[0].header["digest"] == stores[1].header["digest"]
    assert "max_hours" in cap or len(set(found[0])) == cap.get("limit", 12)

    # Parts that overlap, in any containers, are stored once each, and stay on their side.
    seen, held_out = set(), set()
    for turn in range(3):
        first = 2 * choices.randrange(9) * bool(turn)
        part = said[first : first + (6 if turn else 16)]
        source = saved(writer(part), f"part{turn}", choices.choice(["", *CONTAINERS]), choices)
        train = extract(source, "grown", valid_fraction=0.4, append=True, **settings)
        valid = Store("grown-valid")
        seen |= {one.number for one in part}
        sides = [numbers_in(store, said, writer) for store in (train, valid)]
        assert sorted(sides[0] + sides[1]) == sorted(seen) and held_out <= set(sides[1])
        assert not overlap(valid, train)
        held_out = set(sides[1])
