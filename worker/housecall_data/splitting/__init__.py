"""Split an export into a training and an evaluation partition, as a question specifies.

    question = load_question(name_or_path)
    summary = split_export(source_path, question, output_directory)

The same records give byte-identical output, whatever their order and their row ids.
The format of a question is in docs/reference/questions.md.
"""
