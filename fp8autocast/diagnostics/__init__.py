"""The health of a model's scaling state: what the guard met, and what to do about it."""

from .report import Health, ReportError, health

__all__ = ["Health", "ReportError", "health"]
