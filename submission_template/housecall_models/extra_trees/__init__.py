"""The DREAM Challenge method that expands records into time steps for extra trees."""
