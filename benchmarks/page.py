"""The tables of docs/benchmarks.md, made from the files in results/.

A table stands between `<!-- results: NAME ... -->` and `<!-- end -->`, where each NAME is a
benchmark. `python -m benchmarks.chart` writes them.
"""

import json
import re
from pathlib import Path
from statistics import median

RESULTS = Path(__file__).parent / "results"
PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
HEADER = ("Work", "Ours", "Fastest peer", "Its figure", "Ratio", "Ratio to other peers")
TABLE = re.compile(r"(<!-- results: ([\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def read_results(benchmark):
    path = RESULTS / f"{benchmark}.json"
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else []


def library_of(peer):
    return peer.split(",")[0]


def ratios_of(result):
    """How many times better we are than each library at its best setting, the best one first."""
    ours, is_rate = median(result["ours"]), result["unit"].endswith("/s")
    ratios = {
        peer: ours / median(samples) if is_rate else median(samples) / ours
        for peer, samples in result["peers"].items()
    }
    best_settings = {}
    for peer in sorted(ratios, key=ratios.get):
        best_settings.setdefault(library_of(peer), peer)
    return {peer: ratios[peer] for peer in best_settings.values()}


def as_ratio(ratio):
    """Small ratios get a second decimal, so that 0.96 does not read as a draw."""
    decimals = 2 if ratio < 3 else 1 if ratio < 20 else 0
    return f"{ratio:.{decimals}f}x"


def _as_number(value):
    """Three significant digits."""
    value = float(f"{value:.3g}")
    return f"{value / 1e6:g}M" if value >= 1e6 else f"{value:,g}"


def _with_range(samples, unit):
    figure = f"{_as_number(median(samples))} {unit}"
    if len(samples) == 1:
        return figure
    return f"{figure} ({_as_number(min(samples))}–{_as_number(max(samples))})"


def cells_of(result):
    cells = [result["work"], _with_range(result["ours"], result["unit"])]
    if not result["peers"]:
        return [*cells, "", "", "", ""]
    (fastest, ratio), *others = ratios_of(result).items()
    return [
        *cells,
        fastest,
        _with_range(result["peers"][fastest], result["unit"]),
        f"**{as_ratio(ratio)}**",
        ", ".join(f"{library_of(peer)} {as_ratio(other)}" for peer, other in others),
    ]


def line_of(cells):
    return "| " + " | ".join(map(str, cells)) + " |"


def _sources(results):
    """A sentence for each machine and commit, with its commands."""
    settings = {}
    for result in results:
        commands = settings.setdefault((result["hardware"], result["commit"]), {})
        commands[result["command"]] = len(result["ours"])
    sentences = []
    for (hardware, commit), commands in settings.items():
        runs = ", ".join(
            f"`{command}` ({'one round' if rounds == 1 else f'{rounds} rounds'})"
            for command, rounds in commands.items()
        )
        sentences.append(f"Measured on {hardware} at commit {commit}, by {runs}.")
    return " ".join(sentences)


def table_of(results):
    """Columns that no row fills are left out."""
    if not results:
        return "No results have been recorded."
    rows = [cells_of(result) for result in results]
    filled = [column for column in range(len(HEADER)) if any(row[column] for row in rows)]
    rows = [HEADER, ["---"] * len(HEADER), *rows]
    lines = [line_of(row[column] for column in filled) for row in rows]
    return "\n".join([*lines, "", _sources(results)])


def with_tables(text):
    def fill(match):
        results = [result for benchmark in match[2].split() for result in read_results(benchmark)]
        return f"{match[1]}\n{table_of(results)}\n{match[3]}"

    return TABLE.sub(fill, text)
