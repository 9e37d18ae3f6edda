"""The report of which tier each loop got and why, where its values live, and what a trip costs."""

from __future__ import annotations

from collections.abc import Sequence

from cudaep._execution import Orchestrator, Raw
from cudaep._watch.explain import rendering
from cudaep._watch.explain.basis import basis_of, is_settled
from cudaep._watch.explain.outline import outline

__all__ = ["Explanation", "explain", "is_settled"]


class Explanation(str):
    """Text that a prompt shows as it prints, and a notebook as HTML."""

    _html: str

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._html


def explain(orchestrator: Orchestrator, title: str, inputs: Sequence[Raw] | None, source: bool) -> Explanation:
    """The device is active, unless there are no `inputs` and the tier `is_settled`."""
    report = outline(orchestrator, basis_of(orchestrator, inputs), title)
    if not source:
        report.sources.clear()
    elif not report.sources:
        report.notes.append("There is no generated source to show.")
    explanation = Explanation(rendering.as_text(report))
    explanation._html = rendering.as_html(report)
    return explanation
