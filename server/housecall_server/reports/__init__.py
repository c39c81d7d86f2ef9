"""Reports and ensembles that a site has approved."""
