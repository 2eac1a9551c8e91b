"""Defines a rule, and the decorators that make one from a check."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from pdserve_api.spec import ROLES, PDDeployment, RoleName, Spec


@dataclass(frozen=True)
class Violation:
    """One way in which a manifest breaks a rule, and how to fix it."""

    rule: str
    field: str
    reason: str
    fix: str

    def __str__(self) -> str:
        return f"[{self.rule}] {self.field}: {self.reason}. Fix: {self.fix}."


class Breach(NamedTuple):
    """What a rule found, where it can name the field or the fix more exactly than in general."""

    field: str
    found: str
    fix: str | None = None


@dataclass(frozen=True)
class Rule:
    """A condition that a manifest must meet, with the words that explain a refusal."""

    id: str
    field: str  # `<role>` stands for each role that breaks the rule
    reason: str
    fix: str
    # Yields, for each breach, the role (if it is one role's) and what the manifest says.
    breaches: Callable[[PDDeployment], Iterator[tuple[str | None, str] | Breach]]
    when: str  # what the rule refuses, as a sentence for the reference page

    def violations(self, deployment: PDDeployment) -> Iterator[Violation]:
        for breach in self.breaches(deployment):
            if not isinstance(breach, Breach):
                role, found = breach
                breach = Breach(self.field.replace("<role>", role) if role else self.field, found)
            yield Violation(self.id, breach.field, f"{self.reason} ({breach.found})", breach.fix or self.fix)


# A check returns what it found wrong, or None if the rule holds.
SpecCheck = Callable[[Spec], str | None]
RoleCheck = Callable[[Spec, RoleName], str | None]


class RuleTable(list[Rule]):
    """A list of rules, with decorators that add a check of the whole spec or of each role."""

    def spec_rule(
        self, id: str, field: str, *, when: str, reason: str, fix: str
    ) -> Callable[[SpecCheck], None]:
        def add(check: SpecCheck) -> None:
            def breaches(deployment: PDDeployment) -> Iterator[tuple[None, str]]:
                if found := check(deployment.spec):
                    yield None, found

            self.append(Rule(id, field, reason, fix, breaches, when))

        return add

    def role_rule(
        self, id: str, field: str, *, when: str, reason: str, fix: str
    ) -> Callable[[RoleCheck], None]:
        def add(check: RoleCheck) -> None:
            def breaches(deployment: PDDeployment) -> Iterator[tuple[RoleName, str]]:
                spec = deployment.spec
                roles = spec.pools if spec.topology == "colocated" else ROLES
                return ((role, found) for role in roles if (found := check(spec, role)))

            self.append(Rule(id, field, reason, fix, breaches, when))

        return add


def difference(prefill: object, decode: object) -> str | None:
    if prefill == decode:
        return None
    return f"prefill has {prefill or 'none'}, decode has {decode or 'none'}"
