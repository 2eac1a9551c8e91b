"""Collects the rules that a manifest must pass, wherever it is to run."""

from pdserve_api.rules import (
    adapters,
    autoscaling,
    general,
    host_tier,
    kubernetes,
    parallelism,
    pods,
    ranks,
    sources,
    speculation,
    topology,
    unsupported,
)
from pdserve_api.rules.rule import Rule, Violation
from pdserve_api.spec import PDDeployment

__all__ = ["RULES", "Rule", "Violation", "broken_rules"]

RULES: tuple[Rule, ...] = (
    *speculation.RULES,
    *parallelism.RULES,
    *ranks.RULES,
    *general.RULES,
    *topology.RULES,
    *host_tier.RULES,
    *autoscaling.RULES,
    *sources.RULES,
    *adapters.RULES,
    *pods.RULES,
    *kubernetes.RULES,
    *unsupported.RULES,
)


def broken_rules(deployment: PDDeployment) -> list[Violation]:
    return [violation for rule in RULES for violation in rule.violations(deployment)]
