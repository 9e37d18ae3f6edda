"""Rewrite the table in operators.md from the registry: `python docs/operators.py`."""

import re
from pathlib import Path

from cudaep import _ops

PAGE = Path(__file__).with_suffix(".md")


def listed(domains: dict[str, list[str]]) -> str:
    """A family's operators: ONNX's own, and then those of each other domain."""
    return "; ".join((f"`{domain}`: " if domain else "") + ", ".join(names) for domain, names in domains.items())


def with_table(page: str) -> str:
    families: dict[str, dict[str, list[str]]] = {}
    for (domain, name), module in sorted(_ops.registered().items()):
        if module.startswith("cudaep._ops.") and module != "cudaep._ops.custom":
            families.setdefault(module.rpartition(".")[2], {}).setdefault(domain, []).append(name)
    rows = "".join(f"| `{family}.py` | {listed(domains)} |\n" for family, domains in sorted(families.items()))
    return re.sub(r"(?<=\| File \| Operators \|\n\| --- \| --- \|\n)(\|.*\n)*", rows, page)


if __name__ == "__main__":
    PAGE.write_text(with_table(PAGE.read_text()))
