"""What leaves the machine, and what becomes of secrets."""

import gzip
import http.server
import json
import os
import socket
import sys
import threading
from pathlib import Path

import pytest
from support import TOY, cli, losses, run

import hvdac
from hvdac.cluster.supervisor import launcher_command
from hvdac.engine.services import _shareable
from hvdac.util.credentials import masked

SECRET = "s3cr3t/Value+0f@the-user"


@pytest.mark.parametrize(
    "text",
    [
        "sftp://me:{}@host/corpus failed",
        "s3:/key:{}@bucket does not exist",
        "https://host/a?sv=1&sig={}&sp=r",
        "--export=ALL,HF_TOKEN={},X=1",
        "--set loss.teacher.token={}",
        "api_key: '{}'",
        "{{'aws_secret_access_key': '{}'}}",
    ],
)
def test_a_secret_is_masked(text):
    assert masked(text.format(SECRET)) == text.format("***")


@pytest.mark.parametrize(
    "text",
    [
        "abfs://container@account.dfs.core.windows.net/corpus",
        "http://127.0.0.1:9000/bucket/take@1.500.wav",
        "blank_token=<silence> token: <pad> tokens=1234567890",
        "audio/secret.wav: it holds no audio",
    ],
)
def test_other_text_stays(text):
    assert masked(text) == text


def test_settings_are_shared_without_paths_hosts_or_secrets():
    Path("data").mkdir()
    Path("data/letters.txt").touch()
    settings = {"a": "/home/me/teacher/", "b": ["data/letters.txt", "s3://private/x"], "n": 1}
    settings |= {"hub": "openai/whisper-tiny", "loss": {"password": SECRET}}
    wanted = {"a": "teacher", "b": ["letters.txt", "x"], "loss": {"password": "***"}}
    assert _shareable("", settings) == settings | wanted


def test_no_message_or_run_holds_a_secret(store, capsys, monkeypatch):
    class Failing:
        def begin(self, *_):
            raise OSError(f"401 for the key {os.environ['WANDB_API_KEY']}")

        log = close = lambda *_: None

    Path("mine.py").write_text(
        "import dataclasses, toy\nclass Task(toy.Toy):\n    @dataclasses.dataclass(frozen=True)\n"
        "    class Config(toy.Toy.Config):\n        token: str = ''\n"
    )
    url, train = f"ftp://me:{SECRET}@127.0.0.1:1/corpus", [TOY, "--train", store, "--out", "run"]
    said = cli(capsys, "features", "stage", store, url.replace("ftp", "unknown"), status=2).err
    said += cli(capsys, "features", "stage", url.replace("/Value", ""), "copy", status=1).err
    said += cli(capsys, "features", "info", url, status=2).err
    said += cli(capsys, "features", "info", store, url, status=2).err
    said += cli(capsys, "submit", *train, f"--export=ALL,HF_TOKEN={SECRET}", status=2).err
    said += cli(
        capsys, "train", *train, "--set=task=mine:Task", f"--set=token={SECRET}", status=2
    ).err
    assert said.count("127.0.0.1") == 4 and said.count("variable") == 2 and not Path("run").exists()
    monkeypatch.setenv("WANDB_API_KEY", SECRET)
    monkeypatch.setattr(sys, "orig_argv", ["python", "script.py", url])
    hvdac.train(TOY, train=store, out="run", trackers=[Failing()])
    said += capsys.readouterr().err + " ".join(launcher_command(False, ["-np", "2", "true"]))
    kept = b"".join(path.read_bytes() for path in Path("run").rglob("*") if path.is_file())
    assert "401" in said and "-x WANDB_API_KEY" in said and b"127.0.0.1" in kept
    assert "s3cr3t" not in said and b"s3cr3t" not in kept


class Recording(http.server.BaseHTTPRequestHandler):
    """Answers as much of W&B's and MLflow's protocols as a run needs, and keeps every request."""

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        self.server.requests.append(f"{self.path}\n{self.headers}\n".encode() + body)
        reply = json.dumps(self.graphql(json.loads(body)) if "graphql" in self.path else MLFLOW)
        self.send_response(200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply.encode())

    do_GET = do_POST = do_PUT = answer

    def graphql(self, request):
        given = request.get("variables") or {}
        project = {"name": "hvdac", "entity": {"name": "me"}}
        bucket = {"id": "1", "name": given.get("name"), "displayName": "run", "project": project}
        address = f"http://127.0.0.1:{self.server.server_port}/upload"
        files = [
            {"name": name, "uploadUrl": f"{address}/{name}"} for name in given.get("files", [])
        ]
        created = {"runID": "1", "uploadHeaders": [], "files": files}
        data = {
            "viewer": {"entity": "me"},
            "model": None,
            "serverInfo": {"features": []},
            "createRunFiles": created,
        }
        return {"data": data | {"upsertBucket": {"bucket": bucket, "inserted": True}}}

    def log_message(self, *_):
        pass


MLFLOW = {"experiment": {"experiment_id": "1"}, "run": {"info": {"run_id": "a" * 32}}}
MLFLOW |= {"run_info": {"run_id": "a" * 32}}
SOUNDING = """
import sys, numpy as np, hvdac, toy
toy.Toy.evaluate = lambda _: {
    "error": hvdac.Mean(1.0), "original": hvdac.Audio(np.zeros(99), 8000), "text": "confidential"
}
train = dict(train=sys.argv[2], valid=sys.argv[2], steps=2)
hvdac.train(sys.argv[1], out="parent", **train | {"steps": 1})
hvdac.train(sys.argv[1], out="run", branch="parent", trackers=["wandb", "mlflow"], **train)
open("requests-for-audio-follow", "w").close()
hvdac.train(sys.argv[1], out="asked", trackers=["wandb"], tracker_audio=True, **train)
import mlflow.environment_variables, wandb.env  # neither reports to its maker
assert mlflow.environment_variables.MLFLOW_DISABLE_TELEMETRY.get()
assert not wandb.env.error_reporting_enabled()
"""


@pytest.mark.slow
def test_a_tracker_is_sent_numbers_and_settings_and_audio_only_on_request(store, tmp_path):
    class Requests(list):
        def append(self, request):
            is_asked = (tmp_path / "requests-for-audio-follow").exists()
            super().append((is_asked, request))

    run("sh", "-c", "git init -q && git remote add origin https://git.invalid/private.git")
    run(
        "git", "-c", "user.name=a", "-c", "user.email=a@b.invalid", "commit", "--allow-empty", "-m."
    )
    Path("script.py").write_text(SOUNDING)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Recording) as server:
        server.requests, address = Requests(), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"WANDB_BASE_URL": address, "HOME": str(tmp_path)}
        env |= {"MLFLOW_TRACKING_URI": address.replace("//", "//me:s3cr3t@")}
        env |= {"WANDB_MODE": "online", "WANDB_API_KEY": "k" * 40, "PYTHONPATH": str(TOY.parent)}
        try:
            said = run(sys.executable, "script.py", TOY, store, env=env)
        finally:
            server.shutdown()
    assert "Warning" not in said and "s3cr3t" not in said
    sent, asked = (b"\n".join(r for kind, r in server.requests if kind == x) for x in (False, True))
    for service in (b"/file_stream", b"/api/2.0/mlflow/runs/log-batch"):
        requests = b"".join(one for _, one in server.requests if service in one.partition(b"\n")[0])
        assert repr(losses("run")[-1][1]).encode() in requests
    assert b"batch_size" in sent and b"RIFF" in asked and b"confidential" in asked
    private = "RIFF", "confidential", "git.invalid", "a@b", "script.py", tmp_path.parent, sys.prefix
    for text in (*private, f'"{socket.gethostname()}"', f"/{socket.gethostname()}"):
        assert str(text).encode() not in sent, text
