"""`dropless report`: one self-contained HTML page for a run, or for several side by side."""

from dropless.tools.report.page import write_report

__all__ = ["write_report"]
