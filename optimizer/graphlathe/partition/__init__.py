"""Splits a graph between an accelerator and the CPU, or into fusion groups."""

from graphlathe.partition.kinds import FusionRules, Kind, fusion_rules

__all__ = ["FusionRules", "Kind", "fusion_rules"]
