"""Writes the table of docs/configuration.md from the schema. With --check, only says whether it is current."""

import sys
from pathlib import Path

from slurmflash.cli.common import settings_table

HEADER = "| key | default | meaning |\n|---|---|---|\n"

page = Path(__file__).with_name("configuration.md")
rows = [f"| `{key}` | {f'`{default}`' if default else ''} | {doc} |\n" for key, default, doc in settings_table()]
text = page.read_text().partition(HEADER)[0] + HEADER + "".join(rows)
if "--check" not in sys.argv:
    page.write_text(text)
elif text != page.read_text():
    sys.exit("docs/configuration.md is out of date; run `make docs`")
