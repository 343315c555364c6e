"""`hf:` names, fetched by the Hub's own client from a mock server."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest


def sharded(index, *shards):
    return {index: json.dumps({"weight_map": {shard: shard for shard in shards}}), **dict.fromkeys(shards, "shard")}


CONFIG = {"config.json": "{}"}
BINS = sharded("pytorch_model.bin.index.json", "a.bin", "b[1].bin")
SHARDS = sharded("model.safetensors.index.json", "part1.safetensors")
NAMED = {"config.json": '{"transformers_weights": "tuned.safetensors"}', "tuned.safetensors": "tuned"}
SINGLE, OLDER = {"model.safetensors": "new"}, {"model.safetensors": "old"}
PICKLED, UNWANTED = {"pytorch_model.bin": "bin"}, {"training_args.bin": "no", "model.fp16.safetensors": "no"}
MODELSLIM = {"quant_model_description.json": "{}"} | sharded(
    "quant_model_weights.safetensors.index.json", "quant_model_weights-00001-of-00001.safetensors"
)
GPTQ = {"quantize_config.json": '{"bits": 4}', "gptq_model-4bit-128g.safetensors": "packed"}
REPOS = {
    "modelslim": {"main": CONFIG | MODELSLIM | PICKLED | UNWANTED},
    "gptq": {"main": CONFIG | GPTQ},
    "all": {"main": CONFIG | SINGLE | SHARDS | PICKLED | UNWANTED, "v1": CONFIG | OLDER, "refs/pr/2": CONFIG | BINS},
    "shards": {"main": CONFIG | SHARDS | PICKLED | UNWANTED},
    "bin": {"main": CONFIG | PICKLED | BINS | UNWANTED},
    "named": {"main": NAMED | SHARDS},
    "gated": {"main": CONFIG | SINGLE},
    "adapter": {"main": {"adapter_config.json": "{}", "adapter_model.safetensors": "lora"}},
    "empty": {"main": CONFIG},
}


def digest(content):
    return hashlib.sha1(json.dumps(content).encode()).hexdigest()


FETCHED = {
    "all": CONFIG | SINGLE,
    "all@v1": CONFIG | OLDER,
    f"all@{digest(CONFIG | OLDER)}": CONFIG | OLDER,
    "all@refs/pr/2": CONFIG | BINS,
    "shards": CONFIG | SHARDS,
    "bin": CONFIG | PICKLED,
    "named": NAMED,
    "modelslim": CONFIG | MODELSLIM,
    "gptq": CONFIG | GPTQ,
}
REFUSED = {
    "gated": "is gated; ask for access on its page on the Hub, and then log in with `hf auth login`, or set HF_TOKEN",
    "absent": "no such model, or it is private",
    "all@v9": "owner/all has no branch, tag or commit 'v9'",
    "all@": "after its @",
    "adapter": "only an adapter",
    "empty": "holds no checkpoint",
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = [unquote(part) for part in urlsplit(self.path).path.removeprefix("/api/models").split("/")[2:]]
        repo, action, revision, name = [*parts, "", "", "", ""][:4]
        if repo not in REPOS:
            return self.answer(401, "{}", {"X-Error-Code": "RepoNotFound"})
        revisions = REPOS[repo] | {digest(files): files for files in REPOS[repo].values()}
        if (files := revisions.get(revision or "main")) is None:
            return self.answer(404, "{}", {"X-Error-Code": "RevisionNotFound"})
        if action == "tree":
            tree = [{"type": "file", "path": n, "size": len(text), "oid": digest(text)} for n, text in files.items()]
            return self.answer(200, json.dumps(tree), {})
        if action != "resolve":
            about = {"id": f"owner/{repo}", "sha": digest(files), "siblings": [{"rfilename": name} for name in files]}
            return self.answer(200, json.dumps(about), {})
        if repo == "gated" and self.headers["Authorization"] != "Bearer made-up":
            return self.answer(401, "{}", {"X-Error-Code": "GatedRepo"})
        return self.answer(200, files[name], {"X-Repo-Commit": digest(files), "ETag": f'"{digest(files[name])}"'})

    do_HEAD = do_GET

    def answer(self, status, text, headers):
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(text)}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(text.encode() * (self.command == "GET"))

    def log_message(self, *_): ...


FETCH = """
import json, sys
from graphc.compiler.errors import GraphcError
from graphc.runtimes.files.hub import located

def fetch(name):
    try:
        return {path.name: path.read_text() for path in located(f"hf:owner/{name}").iterdir()}
    except GraphcError as error:
        return str(error)

print(json.dumps({name: fetch(name) for name in sys.argv[1:]}))
"""


@pytest.fixture(scope="module")
def fetch(tmp_path_factory):
    """In another process, since the client reads its settings once. Gives the files, or the message, of each name."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "no_proxy": "127.0.0.1"}
        environment |= {"HF_HOME": str(tmp_path_factory.mktemp("hub")), "HF_HUB_DISABLE_TELEMETRY": "1"}

        def fetch(*names, **settings):
            command = [sys.executable, "-c", FETCH, *names]
            return json.loads(subprocess.check_output(command, env=environment | settings))

        yield fetch
        server.shutdown()


def test_only_the_checkpoint_that_the_library_takes_is_fetched_and_it_then_opens_offline(fetch):
    assert fetch(*FETCHED) == FETCHED
    assert fetch(*FETCHED, HF_HUB_OFFLINE="1") == FETCHED


def test_a_refusal_says_the_way_out(fetch):
    said = fetch(*REFUSED)
    assert not {name: said[name] for name, words in REFUSED.items() if words not in said[name]}
    assert fetch("gated", HF_TOKEN="made-up") == {"gated": CONFIG | SINGLE}
