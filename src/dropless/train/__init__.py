"""The trainer: settings, the step, the loop around it, and what a run leaves behind."""
