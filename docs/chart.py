"""Draws performance.svg from the first table of performance.md: each row that has both our time and a peer's."""

import re
from html import escape
from pathlib import Path

WIDTH, ROW, LABELS, BARS = 760, 44, 290, 300
OURS, THEIRS = "#1f6feb", "#9aa4af"

page = Path(__file__).with_name("performance.md")
rows = re.findall(r"^\| ([^|]+) \| ([\d.]+) s[^|]* \| ([\w.` ]+?) ([\d.]+) s", page.read_text().split("\n## ")[1], re.M)
shapes = []
for number, (measure, ours, peer, theirs) in enumerate(rows):
    top, longest = 12 + number * ROW, max(float(ours), float(theirs))
    shapes.append(f'<text x="{LABELS - 10}" y="{top + 21}" text-anchor="end">{escape(measure.replace("`", ""))}</text>')
    for y, name, seconds, colour in ((top, "slurmflash", ours, OURS), (top + 17, peer.strip("`"), theirs, THEIRS)):
        length = BARS * float(seconds) / longest
        shapes.append(f'<rect x="{LABELS}" y="{y}" width="{length:.1f}" height="15" fill="{colour}"/>')
        shapes.append(f'<text x="{LABELS + length + 6:.1f}" y="{y + 12}">{escape(name)} {seconds} s</text>')
height = 32 + len(rows) * ROW
shapes.append(f'<text x="{LABELS}" y="{height - 10}">Shorter is better. Each pair has its own scale.</text>')
page.with_suffix(".svg").write_text(
    f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" font-family="sans-serif" '
    'font-size="13">\n<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(shapes) + "\n</svg>\n"
)
