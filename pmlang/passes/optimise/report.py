"""What the optimiser did to a program."""

from __future__ import annotations

from dataclasses import dataclass, field

from pmlang.ir import Program


@dataclass(frozen=True)
class Rewrite:
    """One region's rewriting. Costs are estimated multiply-adds per call."""

    statement: str
    rules: tuple[str, ...]
    before: int
    after: int


@dataclass(frozen=True)
class Report:
    statements_before: int
    statements_after: int
    rewrites: tuple[Rewrite, ...]
    classes: int  # in the e-graphs; 0 if no rule could apply
    nodes: int
    seconds: float
    fold_tests: Program = field(repr=False, compare=False)  # for `require_foldable`
    call_test: Program | None = field(default=None, repr=False, compare=False)  # see `Program.has_fallback`

    @property
    def saved(self) -> dict[tuple[str, ...], int]:
        """The cost that each combination of rules took away."""
        totals: dict[tuple[str, ...], int] = {}
        for rewrite in self.rewrites:
            totals[rewrite.rules] = totals.get(rewrite.rules, 0) + rewrite.before - rewrite.after
        return totals

    def __str__(self) -> str:
        lines = [
            f"{self.statements_before} statements became {self.statements_after} "
            f"in {self.seconds * 1e3:.1f} ms ({self.classes} e-classes, {self.nodes} e-nodes)"
        ]
        for rules, saved in self.saved.items():
            count = sum(rewrite.rules == rules for rewrite in self.rewrites)
            lines.append(f"  {' + '.join(rules)}: {count} rewritten, {saved:,} multiply-adds saved per call")
        return "\n".join(lines)
