"""Extensions of `housecall_models.shared` for the DREAM methods and the case definition."""
