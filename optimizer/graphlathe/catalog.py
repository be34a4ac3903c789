"""The passes and rules that users can name. Plain data, so the API can check names without torch."""

# Pass -> rule -> what it does.
RULES: dict[str, dict[str, str]] = {
    "simplify": {"dead-code": "Drop values that nothing reads."},
    "conv-shuffle": {"conv-shuffle": "Move stride-by-stride blocks of the input into channels."},
}

NAMES = sorted({*RULES, *(rule for rules in RULES.values() for rule in rules)})
