"""Studies (grids of training runs) with their result tables, and Tables II and III of the HSRMamba paper."""
