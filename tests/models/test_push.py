"""`grpox export --push`, against a stand-in for the hub on loopback."""

import base64
import http.server
import json
import re
import threading

import huggingface_hub.constants
import pytest
from huggingface_hub import ModelCard

import grpox
from grpox.analysis.model_card import model_card
from grpox.cli.main import main
from grpox.runs.run_folder import RunFolder
from tests import support

TOKEN = "hf_" + "t" * 34


class Hub(http.server.BaseHTTPRequestHandler):
    """Keeps one repository, `me/model`, in its server's `files`. That is None until it is made."""

    def do_GET(self):
        files = self.server.files
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.reply({"error": "Invalid token"}, 401)
        elif self.path == "/api/whoami-v2":
            self.reply({"name": "me"})
        elif files is None:
            self.reply({}, 404, {"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in self.path:
            self.reply([{"type": "file", "path": name, "size": 1, "oid": "0"} for name in files])
        else:
            self.reply({"id": "me/model"})

    def do_POST(self):
        body, server = self.rfile.read(int(self.headers["Content-Length"])), self.server
        url = f"{server.url}/me/model"
        if self.path == "/api/repos/create":
            server.created, server.files = json.loads(body), {}
            self.reply({"url": url})
        elif "/preupload/" in self.path:
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            self.reply({"files": [file | mode for file in json.loads(body)["files"]]})
        elif "/commit/" in self.path and server.is_read_only:
            self.reply({"error": "No right to write"}, 403)
        elif "/commit/" in self.path:
            files = [row["value"] for row in map(json.loads, body.splitlines())][1:]
            server.files |= {file["path"]: base64.b64decode(file["content"]) for file in files}
            self.reply({"commitUrl": f"{url}/commit/{'c' * 40}", "commitOid": "c" * 40})
        else:
            self.reply({})

    def reply(self, content, status=200, headers=()):
        body = json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.files, server.is_read_only = None, False
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        for name in ("HF_HUB_DISABLE_XET", "HF_HUB_DISABLE_TELEMETRY"):
            monkeypatch.setattr(huggingface_hub.constants, name, True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    settings = {"eval.data": support.ROWS, "eval.rewards": ["exact_match"]}
    settings["prompt.chat_template_kwargs"] = {"api_key": "hunter2", "note": "```\n# <b>"}
    return support.train(tmp_path_factory.mktemp("run"), settings, steps=1)


def test_the_folder_and_its_card_reach_a_new_private_repository(hub, run, tmp_path):
    assert main(["export", str(run.workdir), str(tmp_path / "out"), "--push", "me/model"]) == 0
    assert hub.created.get("private") or hub.created["visibility"] == "private"
    assert hub.files == {file.name: file.read_bytes() for file in (tmp_path / "out").iterdir()}
    assert "model.safetensors" in hub.files

    card = ModelCard(hub.files["README.md"].decode())
    assert card.data.library_name == "transformers" and "grpox" in card.data.tags
    score = run.evaluations[-1]["eval_test/pass@1"]
    assert "| Step 0 | Step 1 |" in card.text
    assert re.search(rf"\| test \| pass@1 \| .* \| {score:.3f} \(", card.text)
    before, settings, after = card.text.split("```")
    config = json.loads(settings.removeprefix("json"))["config"]
    assert config["prompt"]["chat_template_kwargs"] == {
        "api_key": "<redacted>",
        "note": "```\n# <b>",
    }
    assert "overstate" not in before and after == "\n"


@pytest.mark.parametrize(
    ("name", "token", "files", "words"),
    [
        ("model", TOKEN, None, "OWNER/NAME"),
        ("me/a b", TOKEN, None, "Cannot push to me/a b"),
        ("me/model", "hf_" + "x" * 34, None, "hf auth login"),
        ("me/model", TOKEN, {"model.safetensors": b""}, "already holds files"),
    ],
)
def test_a_push_that_cannot_work_is_refused_before_the_export(
    name, token, files, words, hub, run, tmp_path, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.files = files
    with pytest.raises(grpox.UserError, match=words):
        grpox.export(run.workdir, tmp_path / "out", push=name)
    assert not (tmp_path / "out").exists() and hub.files == files


def test_a_failed_upload_leaves_the_export_and_says_how_to_go_on(hub, run, tmp_path):
    hub.is_read_only = True
    with pytest.raises(grpox.UserError, match=r"(?s)No right to write.*hf upload"):
        grpox.export(run.workdir, tmp_path / "out", push="me/model")
    assert (tmp_path / "out/README.md").exists() and (tmp_path / "out/model.safetensors").exists()


def test_a_card_names_its_base_keeps_names_as_text_and_claims_no_other_steps_scores(run, tmp_path):
    record, folder = RunFolder(run.workdir).read_record(), RunFolder(tmp_path)
    record["model"] |= {"name": "owner/base", "revision": "c" * 40, "is_checkpoint": True}
    record["data"]["name"] = "<img>\n[a](b)"
    folder.write_record(record)
    folder.log_path("eval_metrics").write_text('{"step": 2, "eval_a|b/reward": 0.5}\n')
    card = ModelCard(model_card(folder, 2, adapter_only=True, is_best=True))
    assert (card.data.base_model, card.data.library_name) == ("owner/base", "peft")
    for text in (r"\<img\> \[a\](b)", r"| a\|b | reward | 0.500 |", "overstate"):
        assert text in card.text
    assert "did not evaluate step 3" in model_card(folder, 3, adapter_only=True, is_best=False)
