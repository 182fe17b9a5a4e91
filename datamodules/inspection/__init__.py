"""Looking at data: the user's scorers, issues.csv, and the report as a page."""
