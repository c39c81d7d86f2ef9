"""A correct export that is damaged at random gives the same split, or an error.

The environment variable DAMAGE_SEEDS sets the number of random examples of each kind of damage.
"""

import os
import random

import pytest

from housecall_core.errors import InputError
from housecall_data.questions.loading import load_question
from housecall_data.splitting.service import split_export
from tests.support import export_damage
from tests.support.export_files import write_files
from tests.support.omop_factories import get_date

SEEDS = range(int(os.environ.get("DAMAGE_SEEDS", "1")))
# An export with one of these changes is still sound, so an error is a failure too.
SOUND_CHANGES = (
    export_damage.write_warehouse_parts,
    export_damage.move_column_to_directory_names,
    export_damage.write_tool_dialect,
    export_damage.write_zoned_datetimes_without_dates,
    export_damage.add_placeholder_index_records,
)
DAMAGES = (
    export_damage.misname_part,
    export_damage.add_superseded_delta_file,
    export_damage.omit_table,
    export_damage.empty_table,
    export_damage.omit_people,
    export_damage.truncate_compressed_file,
    export_damage.write_other_formats,
    export_damage.write_other_encoding,
    export_damage.omit_needed_column,
    export_damage.mistype_question,
    export_damage.replace_vocabulary,
    export_damage.end_table_early,
    export_damage.end_export_before_as_of_date,
    export_damage.end_follow_up_early,
)


def split_into_files(export, directory):
    """Split `export`, and return the text of each file of the split."""
    write_files(directory / "export", export.list_files())
    (directory / "question.toml").write_text(export.question_toml)
    split_export(
        directory / "export",
        load_question(str(directory / "question.toml")),
        directory / "split",
        as_of=export.as_of,
        encoding=export.encoding,
    )
    return {
        f"{path.parent.name}/{path.name}": path.read_text() for path in directory.glob("split/*/*")
    }


@pytest.fixture(scope="module")
def expected_files(tmp_path_factory):
    files = split_into_files(
        export_damage.build_correct_export(), tmp_path_factory.mktemp("correct")
    )
    assert files["evaluation/goldstandard.csv"].count(",1\n") > 10
    return files


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("damage", [*SOUND_CHANGES, *DAMAGES])
def test_damaged_export_gives_the_same_split_or_an_error(expected_files, tmp_path, damage, seed):
    rng = random.Random(f"{damage.__name__} {seed}")
    export = export_damage.build_correct_export()
    export.as_of = rng.choice([None, get_date(export_damage.LAST_DAY)])
    damage(export, rng)
    try:
        files = split_into_files(export, tmp_path)
    except InputError:
        if damage in SOUND_CHANGES:
            raise
        assert not (tmp_path / "split").exists()
        return
    changed_names = {name for name, text in expected_files.items() if files.get(name) != text}
    if damage is export_damage.add_placeholder_index_records:
        # The added records stay in the histories, as an allowed blemish.
        changed_names = {name for name in changed_names if "drug_exposure" not in name}
    assert not changed_names
