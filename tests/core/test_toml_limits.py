import pytest

from housecall_core.errors import InputError
from housecall_core.validation import MAX_TOML_BYTES, MAX_TOML_DEPTH, read_toml

EXCESSIVE_FILES = {
    "size": ("#" * (MAX_TOML_BYTES + 1), "the limit is 1,000,000 bytes"),
    "arrays": ("x = " + "[" * 21 + "]" * 21, "over 20 levels deep"),
    "arrays past the stack": ("x = " + "[" * 5000 + "]" * 5000, "over 20 levels deep"),
    "inline tables": ("x = " + "{x = " * 5000 + "1" + "}" * 5000, "over 20 levels deep"),
    "dotted key": ("x." * 500 + "x = 1", "over 20 levels deep"),
    "long dotted key": ("x." * 400_000 + "x = 1", "over 20 levels deep"),
    "decimal integer": ("x = " + "9" * 5000, "over 64 bits"),
    "hexadecimal integer": ("x = [0x" + "f" * 5000 + "]", "over 64 bits"),
}


@pytest.mark.parametrize(("text", "expected"), EXCESSIVE_FILES.values(), ids=EXCESSIVE_FILES)
def test_toml_past_a_limit_gets_one_error_line(tmp_path, text, expected):
    path = tmp_path / "input.toml"
    path.write_text(text)
    with pytest.raises(InputError, match=expected) as error_info:
        read_toml(path)
    [line] = str(error_info.value).splitlines()
    assert line.startswith(str(path))


def test_toml_at_the_limits_is_read(tmp_path):
    text = f"x = {'[' * MAX_TOML_DEPTH}{']' * MAX_TOML_DEPTH}\nseed = {2**63 - 1}\n"
    (tmp_path / "input.toml").write_text(text.ljust(MAX_TOML_BYTES))
    assert read_toml(tmp_path / "input.toml")["seed"] == 2**63 - 1
