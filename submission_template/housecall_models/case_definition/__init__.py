"""A readable case definition, learned by the method of doi:10.1186/s12911-024-02776-w."""
