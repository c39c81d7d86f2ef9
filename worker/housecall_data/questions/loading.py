"""Load a question from a TOML file, or by the name of a built-in question."""

from pathlib import Path

from housecall_core.errors import InputError
from housecall_core.files import is_directory, is_regular_file, path_exists
from housecall_core.validation import read_toml, validate_input
from housecall_data.questions.conflicts import describe_index_conflict
from housecall_data.questions.schema import Question

_BUILTIN_QUESTIONS_DIRECTORY = Path(__file__).with_name("builtin")


def load_question(name_or_path: str, *, labels_path: Path | None = None) -> Question:
    """Read and validate a question. If it is invalid, raise an InputError that names the key.

    If the question sets `outcome.labels`, the labels file is `labels_path` if given, or else the
    file `outcome.labels` in the question file's directory. If `labels_path` is None and that
    directory has no such file, the path stays relative, and `resolve_labels_path` resolves it
    against the export's directory.
    """
    question_path = _resolve_question_path(name_or_path)
    values = read_toml(question_path)
    _read_cohort_definitions(values, question_path)
    question = validate_input(Question, values, source=question_path)
    if message := describe_index_conflict(question):
        raise InputError(f"{question_path}: {message}")
    if question.outcome.labels is None:
        if labels_path:
            raise InputError(
                f"--labels does not apply: {question_path} takes its labels from the export, "
                "as its [outcome] defines. Omit --labels."
            )
        return question
    if labels_path is None:
        labels_path = question_path.parent / question.outcome.labels
        if not path_exists(labels_path):
            return question
    outcome = question.outcome.model_copy(update={"labels": labels_path.absolute()})
    return question.model_copy(update={"outcome": outcome})


def resolve_labels_path(question: Question, source_path: Path) -> Path | None:
    """Return the question's labels file for the export at `source_path`, if it has one."""
    if question.outcome.labels is None:
        return None
    export_directory = source_path if is_directory(source_path) else source_path.parent
    return export_directory / question.outcome.labels


def find_builtin_path(question: Question) -> Path | None:
    """Return the file of the built-in question that equals `question`, apart from its labels."""
    path = _BUILTIN_QUESTIONS_DIRECTORY / f"{question.name}.toml"
    if not path_exists(path):
        return None
    builtin_fields, fields = (
        candidate.model_dump(exclude={"outcome": {"labels"}})
        for candidate in (load_question(str(path)), question)
    )
    return path if builtin_fields == fields else None


def _read_cohort_definitions(value: object, question_path: Path) -> None:
    """Set `cohort_definition` to the text of the file `cohort`, in each TOML table in `value`."""
    if isinstance(value, dict) and isinstance(value.get("cohort"), str):
        path = question_path.parent / value["cohort"]
        try:
            value["cohort_definition"] = path.read_text(encoding="utf-8-sig")
        except OSError as error:
            raise InputError(
                f"{question_path}: cannot read the cohort {path}: {error.strerror}. The path is "
                "relative to the question's directory."
            ) from None
        except UnicodeDecodeError:
            raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            _read_cohort_definitions(child, question_path)


def _resolve_question_path(name_or_path: str) -> Path:
    """Return the question's file. An existing file takes precedence over a built-in name."""
    builtin_paths = {
        path.stem: path for path in sorted(_BUILTIN_QUESTIONS_DIRECTORY.glob("*.toml"))
    }
    path = Path(name_or_path)
    if name_or_path in builtin_paths and not is_regular_file(path):
        return builtin_paths[name_or_path]
    if not path_exists(path):
        raise InputError(
            f"There is no question {name_or_path}. Give a TOML file, or one of: "
            f"{', '.join(builtin_paths)}."
        )
    return path
