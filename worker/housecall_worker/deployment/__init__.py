"""Uses trained models after they were scored: on new patients, or exported as an archive."""
