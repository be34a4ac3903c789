"""Reports for people: the tables, charts and pages that the terminal and the dashboard share."""
