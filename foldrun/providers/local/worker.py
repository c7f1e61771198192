"""The embedded model's process: fetches the model, serves it, and exits when its stdin closes."""

import os
import sys
import threading
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

from foldrun.diagnostics import UserError, missing_extra
from foldrun.providers.local import (
    CONCURRENCY,
    DEFAULT_MODEL,
    EXTRA_MODULES,
    Downloading,
    Listening,
    OnDownload,
    ServeModel,
    StartFailed,
    WorkerMessage,
)
from foldrun.providers.local.store import model_file

# The context window is capped at this many tokens, since its memory is allocated at the start: many gigabytes
# for a 128k model.
MAX_WINDOW = 32_768
ERRORS_ONLY = 1


def main() -> None:
    # Libraries print to stdout; that goes to the log, so that only reports travel on the pipe.
    pipe = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)

    def report(value: WorkerMessage) -> None:
        pipe.write(msgspec.json.encode(value) + b"\n")

    request = msgspec.json.decode(sys.stdin.buffer.readline(), type=ServeModel)
    watcher = threading.Thread(target=exit_with_parent, daemon=True)
    watcher.start()
    try:
        server = serve(request, lambda label, done, total: report(Downloading(label, done, total)))
    except UserError as error:
        report(StartFailed(error.message, error.hint))
    else:
        report(Listening(server.listening_address))
    watcher.join()


def exit_with_parent() -> None:
    """The system closes the pipe however the parent ends, `kill -9` included."""
    os.read(0, 1)
    os._exit(0)


def serve(request: ServeModel, on_download: OnDownload) -> Any:
    llama = import_llama()  # fails before the download if llama.cpp's library is missing
    path = model_file(request.model, on_download)
    params = llama.CommonParams()
    configure(params, path, request)
    try:
        return llama.Server(params)
    except RuntimeError as error:
        fix = "replace the file" if path == Path(request.model).expanduser() else f"delete {path.parent}"
        raise UserError(
            f"llama.cpp could not load {path}",
            f"if it is damaged, {fix} and run again; otherwise choose another model",
        ) from error


def import_llama() -> Any:
    if not all(map(find_spec, EXTRA_MODULES)):
        raise missing_extra("local", "the embedded model")
    try:
        import xllamacpp  # type: ignore[import-untyped]
    except ImportError as error:
        if "libgomp" in str(error):
            raise UserError(
                "the embedded model needs the OpenMP library, libgomp",
                "install it with `apt install libgomp1` or `dnf install libgomp`",
            ) from error
        raise UserError(
            f"llama.cpp cannot be loaded on this machine: {error}",
            "install what it names, or use another provider, such as `provider: ollama`",
        ) from error
    return xllamacpp


def configure(params: Any, path: Path, request: ServeModel) -> None:
    params.model.path = str(path)
    params.hostnames = ["127.0.0.1"]
    params.port = 0
    params.api_keys = [request.token]
    params.ui = False
    params.endpoint_slots = False
    params.verbosity = ERRORS_ONLY
    params.warmup = False

    params.n_parallel = CONCURRENCY
    # 0 means the model's own context window. The server also lowers MAX_WINDOW to that if it is smaller.
    params.n_ctx = 0 if request.model == DEFAULT_MODEL else MAX_WINDOW
    params.ctx_shift = False
    params.cache_ram_mib = 1024
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = thread_count()

    sampling = params.sampling
    sampling.temp = 0.0
    # At temperature 0, a model tends to repeat itself endlessly. These penalties stop that, but still let it
    # quote a sentence.
    sampling.penalty_repeat = 1.05
    sampling.dry_multiplier = 0.8
    sampling.dry_allowed_length = 32
    sampling.dry_penalty_last_n = 512


def thread_count() -> int:
    """Leaves one core free, since one llama.cpp thread that loses its core stalls all the others."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, min(cores - 1, 8))


if __name__ == "__main__":
    main()
