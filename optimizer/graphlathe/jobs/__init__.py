"""One optimization from start to end: passes, race, delivery and report."""
