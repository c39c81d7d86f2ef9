"""What the API and the pages share: dependencies, middleware and responses."""
