"""The default model of `housecall init`. It does not import `housecall_models.shared`."""
