"""A small real model, served by Ollama. It proves the plumbing; its answers are often poor."""

import contextlib
import shutil
from collections.abc import Iterator

import httpx

from enrich_console.local.daemon import Daemon, accepts
from enrich_console.local.programs import announce, install
from enrich_fleet.errors import EnrichError
from enrich_fleet.home import home
from enrich_fleet.text import one_line

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAME = "smollm2"
# The OpenAI-style endpoint samples at temperature 1 unless told otherwise, which makes a model this small babble.
_MODELFILE = "FROM ./weights\nPARAMETER top_k 2\n"


@contextlib.contextmanager
def local_model() -> Iterator[str]:
    """Serves the model NAME, and yields its base URL."""
    prefix, daemon = install("ollama"), Daemon(home() / "services/ollama")
    port = daemon.identity("port")["port"]
    address, ollama = f"127.0.0.1:{port}", prefix / "bin/ollama"
    env = {"OLLAMA_HOST": address, "OLLAMA_MODELS": str(daemon.folder / "models"), "OLLAMA_NO_CLOUD": "1"}
    with contextlib.ExitStack() as cleanup:
        if not daemon.running():
            cleanup.callback(daemon.stop)
            daemon.start([ollama, "serve"], env, lambda: accepts(port))
        if httpx.post(f"http://{address}/api/show", json={"model": NAME}, trust_env=False, timeout=60).is_error:
            _download(daemon)
            daemon.run([ollama, "create", NAME, "-f", daemon.write("Modelfile", _MODELFILE)], env)
            shutil.rmtree(daemon.folder / "weights")
        yield f"http://{address}/v1"


def _download(daemon: Daemon) -> None:
    from huggingface_hub import snapshot_download

    announce(f"Downloading the model {REPOSITORY} from huggingface.co (260 MiB, once) into {daemon.folder}")
    weights = daemon.folder / "weights"
    wanted = ["model.safetensors", "config.json", "generation_config.json", "tokenizer*", "special_tokens_map.json"]
    try:
        snapshot_download(REPOSITORY, local_dir=weights, allow_patterns=wanted)
    except Exception as error:
        raise EnrichError(f"Cannot download {REPOSITORY}: {one_line(error)}. Set LLM_URL to use your own.") from error
    for path in (weights, *weights.iterdir()):
        path.chmod(0o755 if path.is_dir() else 0o644)
