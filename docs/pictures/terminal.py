"""Records a run as docs/terminal.svg: uv run --with pexpect --with pyte docs/pictures/terminal.py"""

import sys
import time
from contextlib import suppress
from html import escape
from itertools import groupby, pairwise

import pexpect
import pyte
from invoices import ROOT, workspace

COLUMNS, ROWS = 100, 32
CELL, LINE, MARGIN = 8.4, 18, 16  # pixels
FRAME, READING, LAST_FRAME = 0.2, 2, 6  # seconds
PROMPT = "y or n]:"
COLOURS = {"red": "#ff7b72", "green": "#56d364", "brown": "#e3b341", "blue": "#79c0ff", "cyan": "#56d4dd"}


def spans(cells):
    """One row as SVG. Each word has its own position, so that columns line up in any font."""
    runs = groupby(range(COLUMNS), lambda x: (cells[x].data.strip() != "", cells[x].fg, cells[x].bold))
    for (visible, colour, bold), columns in runs:
        if visible:
            columns = list(columns)
            style = f' fill="{COLOURS[colour]}"' if colour in COLOURS else ""
            style += ' font-weight="bold"' if bold else ""
            word = escape("".join(cells[x].data for x in columns))
            yield f'<tspan x="{MARGIN + columns[0] * CELL:.0f}"{style}>{word}</tspan>'


def record(project):
    """Runs the flow in a pseudo-terminal, approving when asked. Gives each frame's time and rows."""
    screen = pyte.Screen(COLUMNS, ROWS)
    stream = pyte.ByteStream(screen)
    stream.feed(b"$ foldrun run invoices\r\n")
    child = pexpect.spawn(
        sys.executable,
        ["-m", "foldrun", "run", "invoices"],
        cwd=project.root,
        env=project.env | {"TERM": "xterm", "LANG": "C.UTF-8"},
        dimensions=(ROWS, COLUMNS),
    )
    frames, started = [], time.monotonic()
    while True:
        frames.append((time.monotonic() - started, ["".join(spans(screen.buffer[y])) for y in range(ROWS)]))
        if child.eof():
            break
        if screen.display[screen.cursor.y].rstrip().endswith(PROMPT):
            time.sleep(READING)
            child.sendline("y")
        time.sleep(FRAME)
        with suppress(pexpect.TIMEOUT, pexpect.EOF):
            while True:
                stream.feed(child.read_nonblocking(65536, timeout=0.02))
    child.close()
    if child.exitstatus:
        sys.exit("The run did not complete:\n" + "\n".join(screen.display))
    return frames


def animate(frames):
    """Each row is drawn once for as long as it stays the same. Without animation, the last frame shows."""
    length = frames[-1][0] + LAST_FRAME
    width, height = round(COLUMNS * CELL) + 2 * MARGIN, ROWS * LINE + 2 * MARGIN
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" fill="#e6edf3" font-size="14" '
        'font-family="Menlo, DejaVu Sans Mono, Consolas, monospace">'
        '<rect width="100%" height="100%" rx="8" fill="#0d1117"/>'
    )
    for y in range(ROWS):
        changes = [(next(same)[0], row) for row, same in groupby(frames, lambda frame, y=y: frame[1][y])]
        for (start, row), (end, _) in pairwise([*changes, (length, "")]):
            if row:
                yield (
                    f'<text y="{MARGIN + y * LINE + 14}" opacity="{int(end == length)}">{row}'
                    f'<animate attributeName="opacity" values="0;1;0" calcMode="discrete" '
                    f'dur="{length:.1f}s" keyTimes="0;{start / length:.3f};{end / length:.3f}" '
                    'repeatCount="indefinite"/></text>'
                )
    yield "</svg>\n"


with workspace() as books:
    (ROOT / "docs/terminal.svg").write_text("\n".join(animate(record(books))), encoding="utf-8")
