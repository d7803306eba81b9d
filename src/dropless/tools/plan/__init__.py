"""`dropless plan`: which layouts fit and how fast they may be, by arithmetic alone."""

from dropless.tools.plan.output import print_plan

__all__ = ["print_plan"]
