"""Rewrite the table in operators.md from the registry: `python docs/operators.py`."""

import re
from pathlib import Path

from cudaep import _ops

PAGE = Path(__file__).with_suffix(".md")


def with_table(page: str) -> str:
    families: dict[str, list[str]] = {}
    for (domain, name), module in sorted(_ops.registered().items()):
        if module.startswith("cudaep._ops.") and module != "cudaep._ops.custom":
            families.setdefault(module.rpartition(".")[2], []).append(f"{name} ({domain})" if domain else name)
    rows = "".join(f"| `{family}.py` | {', '.join(names)} |\n" for family, names in sorted(families.items()))
    return re.sub(r"(?<=\| File \| Operators \|\n\| --- \| --- \|\n)(\|.*\n)*", rows, page)


if __name__ == "__main__":
    PAGE.write_text(with_table(PAGE.read_text()))
