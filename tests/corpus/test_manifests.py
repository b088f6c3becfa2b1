"""Manifests as people save them."""

import csv
import gzip
import io
import json
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import cli, make_store, voice, write

from hvdac import Store, UserError
from hvdac.corpus.columns import Columns
from hvdac.corpus.layouts.manifest import Manifest
from hvdac.corpus.layouts.table import layout_of
from hvdac.corpus.notes import Account
from hvdac.corpus.sources.folders import located

ROWS = [("audio/a b.WAV", 'She said "hi", twice'), ("audio/été.wav", "Ça va; oui")]


@pytest.fixture(autouse=True)
def audio(own_folder):
    for seed, (path, _) in enumerate(ROWS):
        write(f"corpus/{path}", voice(1, seed=seed), format="WAV")


def table(delimiter=",", header=("path", "text"), rows=ROWS):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return text.getvalue()


def json_lines(**extra):
    return "".join(json.dumps({"audio_filepath": p, "text": t} | extra) + "\n" for p, t in ROWS)


def read_manifest(path):
    source, file = located(str(path.absolute()))
    manifest = Manifest(file, source, Columns(), Account(), set())
    return layout_of(manifest).read(manifest)


def contents(name, data):
    Path("corpus", name).write_bytes(data if isinstance(data, bytes) else data.encode())
    store = Store(make_store("store", f"corpus/{name}"))
    return [(one.id, one.text, one.length) for one in map(store.recording, range(len(store)))]


SAME = {
    "clean.csv": table(),
    "tabs.tsv": table("\t"),
    "semicolons.csv": table(";"),
    "hint.csv": "sep=;\n" + table(";"),
    "case.csv": table(header=(" Path ", "TEXT")),
    "title.csv": "My corpus,\n\n" + table() + ",\n\n",
    "twice.csv": table(rows=ROWS[:1]) + "\ufeff" + table(rows=ROWS[1:]),
    "bom.csv": table().replace("\n", "\r\n").encode("utf-8-sig"),
    "wide.txt": table("\t").encode("utf-16"),
    "bare-wide.csv": table().encode("utf-16-be"),
    "mac.csv": table(rows=[(unicodedata.normalize("NFD", path), text) for path, text in ROWS]),
    "windows.csv": table().replace("/", "\\"),
    "clean.jsonl": json_lines(duration=1.0),
    "nemo.json": "\n" + json_lines(duration=0.99) + "\n",
    "list.json": json.dumps([{"path": path, "text": text} for path, text in ROWS], indent=1),
    "speechbrain.json": json.dumps(
        {path: {"wav": "{data_root}/" + path, "words": text} for path, text in ROWS}, indent=2
    ),
    "packed.jsonl.gz": gzip.compress(json_lines().encode("utf-8-sig")),
}


@pytest.mark.parametrize("name", SAME)
def test_every_spelling_gives_the_same_store(name):
    assert contents(name, SAME[name]) == [(*row, 16000) for row in ROWS]


def test_a_plain_list():
    found = contents(
        "files.txt", f'# two files\n"{ROWS[0][0]}"\n\n{Path("corpus", ROWS[1][0]).resolve()}\n'
    )
    assert [(Path(key).name, length) for key, _, length in found] == [
        ("a b.WAV", 16000),
        ("été.wav", 16000),
    ]


def test_common_voice_has_its_clips_apart_and_its_quotes_bare():
    Path("corpus/audio").rename("corpus/clips")
    text = 'client_id\tpath\tsentence\nx\ta b.WAV\t"Open\nx\tété.wav\t"Quoted."\n'
    assert [row[1] for row in contents("train.tsv", text)] == ['"Open', '"Quoted."']


@pytest.mark.parametrize(
    ("body", "texts"),
    [
        ('a\t"one\n\n""two"""\t1\nb\tthree\t2\n', ['one\n\n"two"', "three"]),
        ('a\t"Open\t1\nb\tclosed."\t2\n', ['"Open', 'closed."']),
    ],
)
def test_a_quote_in_a_tsv_may_span_lines_or_be_plain_text(body, texts):
    Path("m.tsv").write_text(f"path\ttext\tspeaker\n{body}")
    assert [row.cells["text"] for row in read_manifest(Path("m.tsv"))] == texts


@pytest.mark.parametrize("text", ['sep=|\n"a"|"1"|"say ""one"""\n||\n', 'a|1|say "one"|\n'])
def test_ljspeechs_table_after_a_spreadsheet(text):
    Path("m.csv").write_text(text)
    assert [(row.path, row.cells["text"]) for row in read_manifest(Path("m.csv"))] == [
        ("a.wav", 'say "one"')
    ]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("m.jsonl", json_lines(offset=0.25, duration=0.5)),
        (
            "m.csv",
            table(";", ("path", "offset", "duration"), [(p, "0,25", "0,5") for p, _ in ROWS]),
        ),
    ],
)
def test_an_offset_makes_a_segment(name, data):
    assert [row[2] for row in contents(name, data)] == [8000, 8000]
    assert Store("store").audio(1) == pytest.approx(voice(1, seed=1)[4000:12000], abs=1e-4)


def test_kaldi():
    Path("corpus/text").write_text("r1 whole\ns1 first  part\ns2\n")
    scp = "r1 audio/a b.WAV\nr2\taudio/été.wav\n"
    assert contents("wav.scp", scp) == [("r1", "whole", 16000), ("r2", "", 16000)]
    Path("corpus/segments").write_text("s1 r2 0.1 0.35\ns2 r1 0.5 -1\n")
    assert contents("wav.scp", scp) == [("s1", "first  part", 4000), ("s2", "", 8000)]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("wav.scp", "a audio/été.wav\nb touch sprung |\n", "wav.scp, line 2: .* shell pipe"),
        ("wav.scp", "a x.wav\na y.wav\n", "line 2: the id 'a' is on line 1"),
        ("m.jsonl", json_lines() + '{"audio_filepath": ', "line 3: .* not a JSON object"),
        ("m.jsonl", '{"clip": "a.wav"}', "line 1: no audio_filepath"),
        ("m.jsonl", json_lines(offset=-1), "line 1: offset is -1"),
        ("m.jsonl", json_lines(offset=float("nan")), "line 1: offset is nan"),
        ("m.csv", "path,start,end\na.wav,,2\n", "line 2: .* no start"),
        ("m.json", '[{"audio_filepath": "a.wav"},\n{"audio_f', "line 2: .* not a JSON object"),
        ("m.csv", "path,text\na.wav,one, two\n", "line 2: 3 cells under 2"),
        ("m.csv", 'path,text\na.wav,x\nb.wav,"open\nc.wav,y\n', "line 3: unbalanced"),
        ("m.csv", 'path,duration\na.wav,"1,234"\n', "line 2: duration is '1,234'"),
        ("m.csv", "clip,text\naudio/été.wav,x\n", "line 1: .* `path` column"),
        ("m.csv", table().encode("cp1252"), "line 3: .* Save the file as UTF-8"),
        ("m.csv", "path\n", "lists no recordings"),
    ],
)
def test_what_is_ambiguous_or_wrong_names_its_line(name, data, message):
    with pytest.raises(UserError, match=message):
        contents(name, data)
    assert not Path("sprung").exists() and not Path("store").exists()


def test_a_missing_file_is_listed(capsys):
    contents("m.csv", table(rows=[*ROWS, ("gone.wav", "")]))
    (skipped,) = json.loads(cli(capsys, "features", "info", "store", "--json").out)["skipped"]
    assert skipped == {
        "path": str(Path("corpus/gone.wav").resolve()),
        "reason": "there is no such file",
        "kind": "skipped",
    }


WORDS = st.text("ab é\"',;|#{\u2028", max_size=8).map(lambda text: f"x{text}y")


@given(
    st.lists(st.tuples(WORDS, WORDS), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_any_table_reads_back(rows, delimiter, encoding, ending):
    Path("any.csv").write_bytes(table(delimiter, rows=rows).replace("\n", ending).encode(encoding))
    assert [(row.path, row.cells["text"]) for row in read_manifest(Path("any.csv"))] == rows


@given(
    st.sampled_from(["m.csv", "wav.scp"]),
    st.lists(st.sampled_from([*'\n\t,;"{}:[ \0', "path", "offset", "1", "null"])),
)
def test_no_text_crashes_the_reader(name, pieces):
    Path(name).write_text("".join(pieces))
    try:
        assert all(row.line > 0 for row in read_manifest(Path(name)))
    except UserError as error:
        assert name in str(error)
