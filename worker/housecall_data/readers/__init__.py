"""Readers for OMOP exports, gold standards and predictions.

To query an OMOP export, in any of the forms in docs/reference/input-formats.md:

    with open_workspace(scratch_directory) as workspace:
        export = OmopExport(source_path, workspace)
        export.query_table("measurement", "SELECT count(*) FROM @rows").fetchall()
        export.load_table("person")  # Creates the table `person` in workspace.db.

`@rows` has the table's CDM 5.3 columns with their types. A column that a file lacks is NULL.
`export.unread_files` lists the other files, some of which may hold rows of a table.
An invalid file raises an InputError that names the file, row, column and cause.
"""
