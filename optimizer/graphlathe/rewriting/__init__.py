"""The rule driver, and what rules share."""
