"""Looking at data: the report as a page, issues.csv, and a batch. Start at `show`."""
