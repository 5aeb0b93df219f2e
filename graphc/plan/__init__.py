"""Defines memory plans, which say where each value of a scheduled graph lives."""

from graphc.plan.plan import Buffer, Place, Plan
from graphc.plan.report import Report

__all__ = ["Buffer", "Place", "Plan", "Report"]
