"""Round trips to `foldrun lsp` on a generated workspace: python tests/lsp/timings.py [AGENTS_AND_FLOWS]"""

import asyncio
import sys
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

from lsprotocol import types as lsp
from pytest_lsp import ClientServerConfig


def generate(root, count):
    (root / "flows").mkdir()
    for n in range(count):
        (root / f"agents/a{n}").mkdir(parents=True)
        (root / f"agents/a{n}/agent.md").write_text("---\ndescription: Works.\ntools: [read]\n---\nWork.\n")
        steps = (f"{step}. [[a{(n + step) % count}]] - go\n   retry: 1\n" for step in range(1, 6))
        (root / f"flows/f{n}.md").write_text("".join(steps))


async def measure(root):
    client = await ClientServerConfig([sys.executable, "-m", "foldrun", "lsp"], server_env={}).start()
    await client.initialize_session(lsp.InitializeParams(lsp.ClientCapabilities()))
    uri, text = (root / "flows/f0.md").as_uri(), (root / "flows/f0.md").read_text()
    at = {"text_document": lsp.TextDocumentIdentifier(uri), "position": lsp.Position(0, 6)}

    async def open_file(_):
        item = lsp.TextDocumentItem(uri, "markdown", 0, text)
        client.text_document_did_open(lsp.DidOpenTextDocumentParams(item))
        await client.wait_for_notification(lsp.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)

    async def retype(n, more=""):
        change = lsp.TextDocumentContentChangeWholeDocument(f"{text}{more}\nNote {n}\n")
        document = lsp.VersionedTextDocumentIdentifier(n, uri)
        client.text_document_did_change(lsp.DidChangeTextDocumentParams(document, [change]))
        await client.wait_for_notification(lsp.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)

    for name, times, action in (
        ("first file", 1, open_file),
        ("diagnostics", 15, retype),
        ("with an unknown name", 15, lambda n: retype(n, f"6. [[a{n}x]] - go\n")),
        ("completion", 15, lambda _: client.text_document_completion_async(lsp.CompletionParams(**at))),
        ("hover", 15, lambda _: client.text_document_hover_async(lsp.HoverParams(**at))),
        ("definition", 15, lambda _: client.text_document_definition_async(lsp.DefinitionParams(**at))),
    ):
        taken = []
        for n in range(times):
            start = perf_counter()
            await action(n)
            taken.append((perf_counter() - start) * 1000)
        print(f"{name}: median {median(taken):.0f} ms, worst {max(taken):.0f} ms")
    await client.shutdown_session()
    await client.stop()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        generate(Path(folder), int(sys.argv[1]) if sys.argv[1:] else 1000)
        asyncio.run(measure(Path(folder)))
