"""Bootstrap scoring and the analysis of predictions, on arrays in memory."""
