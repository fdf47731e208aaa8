"""Model evaluation: quality scores, complexity, reports and figures."""
