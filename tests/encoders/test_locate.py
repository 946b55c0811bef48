"""Backbones by name, from a stand-in for the hub on loopback, through its real client."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from helpers.models import write_backbone
from huggingface_hub import constants, file_download, hf_hub_download
from safetensors.numpy import save

from everlearn import EverlearnError, Learner
from everlearn.encoders.weights import load_weights

FIRST, SECOND = "a" * 40, "b" * 40
CONFIG = {"model_type": "vit", "num_attention_heads": 2, "num_hidden_layers": 12}
NORMALISATION = {"image_mean": [0.1, 0.2, 0.3], "image_std": [1, 1, 1]}


@pytest.fixture
def hub(weights, tmp_path, monkeypatch):
    """`commits` holds the files of someone/vit, and the last is its main branch."""
    files = {
        "config.json": json.dumps(CONFIG).encode(),
        "preprocessor_config.json": json.dumps(NORMALISATION).encode(),
        "model.safetensors": save(weights),
    }
    hub = SimpleNamespace(
        commits={FIRST: files}, files=files, requests=[], cache=tmp_path / "cache"
    )

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            hub.requests.append(self.path)
            _, _, name, _, revision, file = self.path.split("/")
            commit = list(hub.commits)[-1] if revision == "main" else revision
            content = hub.commits.get(commit, {}).get(file)
            fault = {"vit": None, "gated": "GatedRepo"}.get(name, "RepoNotFound")
            fault = fault or ("RevisionNotFound" if commit not in hub.commits else None)
            fault = fault or ("EntryNotFound" if content is None else None)
            self.send_response(200 if not fault else 404 if name == "vit" else 401)
            content = b"" if fault else content
            headers = {"X-Error-Code": fault or "", "X-Repo-Commit": commit}
            headers |= {"ETag": hashlib.sha256(content).hexdigest(), "Content-Length": len(content)}
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template}
        for name, value in (
            settings | {"HF_HUB_CACHE": str(hub.cache), "HF_HUB_OFFLINE": False}
        ).items():
            monkeypatch.setattr(constants, name, value)
        # Older versions of the client copy it at their import.
        monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        hub.stop = lambda: (server.shutdown(), server.server_close())
        yield hub
        server.shutdown()


@pytest.mark.parametrize("lacking", [None, "preprocessor_config.json"])
def test_the_hub_is_asked_only_until_all_is_on_disk(lacking, hub):
    hub.files.pop(lacking, None)
    first = load_weights("someone/vit").record
    hub.requests.clear()
    assert (load_weights("someone/vit").record, hub.requests) == (first, [])


def test_a_cache_that_another_program_filled_gets_its_normalisation(hub):
    for file in ("config.json", "model.safetensors"):  # as transformers' AutoModel leaves it
        hf_hub_download("someone/vit", file)
    assert load_weights("someone/vit").normalisation.mean == (0.1, 0.2, 0.3)


def test_a_model_gets_its_own_weights_after_the_repository_has_changed(hub, weights, tmp_path):
    Learner("someone/vit").save(path := tmp_path / "model")
    changed = save(weights | {"norm.bias": weights["norm.bias"] + 1})
    hub.commits[SECOND] = hub.files | {"model.safetensors": changed}
    for cached in (False, True):
        shutil.rmtree(hub.cache)
        if cached:
            Learner("someone/vit")
        assert Learner.load(path).classes == []


def test_the_same_weights_serve_under_another_commit(hub, tmp_path):
    Learner("someone/vit").save(path := tmp_path / "model")
    hub.commits = {SECOND: hub.files}
    shutil.rmtree(hub.cache)
    Learner.load(path)
    hub.stop()
    assert Learner.load(path).classes == []


@pytest.mark.parametrize(
    ("name", "cause"), [("someone/gated", "gated.*HF_TOKEN"), ("someone/vti", "spelling")]
)
def test_a_refusal_of_the_hub_is_explained(name, cause, hub):
    with pytest.raises(EverlearnError, match=cause):
        load_weights(name)


def test_sharded_weights_are_named(hub, weights, tmp_path):
    hub.files["model.safetensors.index.json"] = hub.files.pop("model.safetensors")
    folder = write_backbone(tmp_path / "vit", weights)
    (folder / "model.safetensors").rename(folder / "model.safetensors.index.json")
    for name in ("someone/vit", str(folder)):
        with pytest.raises(EverlearnError, match="sharded"):
            load_weights(name)


def test_an_unreachable_hub_says_how_to_bring_the_weights(hub):
    hub.stop()
    with pytest.raises(EverlearnError, match=r"could not be downloaded.*into a folder"):
        load_weights("someone/vit")


def test_a_missing_local_path_is_not_looked_up_on_the_hub(hub, tmp_path):
    with pytest.raises(EverlearnError, match="no backbone at"):
        load_weights(str(tmp_path / "gone"))
    assert hub.requests == []
