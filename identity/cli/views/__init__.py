"""Reports and their differences, laid out for a terminal or a page."""
