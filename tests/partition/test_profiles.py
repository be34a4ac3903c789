import json
import tomllib

import pytest

from graphlathe.errors import InvalidOptions
from graphlathe.options import Options
from graphlathe.partition.capabilities import Capabilities
from graphlathe.profile import read_profile, shipped_profile

TEXT = """\
# dtypes and limits of our chip
dtypes = ["float32", "int8"]
operators = ["aten.conv2d", "aten.relu"]

[limits."aten.conv2d"]
ranks = [4]
arguments.stride = { max = 2 }
"""


def parsed(folder, text, name="chip.toml"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_profile(folder / name)


@pytest.mark.parametrize("name", ["cuda", "onnxruntime", "example-npu"])
def test_shipped_profiles_name_real_operators(name):
    assert read_profile(name) == name
    assert Capabilities(shipped_profile(name)).has("aten.relu")


def test_a_profile_travels_in_the_options(tmp_path):
    options = Options(accelerator=parsed(tmp_path, TEXT))
    assert Options.model_validate_json(options.model_dump_json()) == options
    assert options.accelerator.name == "chip"
    assert options.accelerator.limits["aten.conv2d"].arguments["stride"].max == 2


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("\ufeff" + TEXT.replace("\n", "\r\n"), "chip.toml"),
        (TEXT.replace('limits."aten.conv2d"', "limits.aten.conv2d"), "chip.toml"),
        (TEXT.replace("float32", "torch.float").replace("int8", " INT8"), "chip.toml"),
        (json.dumps(tomllib.loads(TEXT)), "chip.JSON"),
    ],
    ids=["Windows", "unquoted", "other spellings", "JSON"],
)
def test_other_ways_to_write_it(tmp_path, text, name):
    assert parsed(tmp_path, text, name) == parsed(tmp_path, TEXT)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("operators", "operaters", r"line 3: there is no setting 'operaters'.*mean 'operators'"),
        ('"int8"', '"flaot16"', r"line 2: dtypes: 'flaot16' is not a dtype; .* 'float16'"),
        ("ranks", "rank", r"line 6: limits.aten.conv2d: .*mean 'ranks'"),
        ("max = 2", 'max = "two"', r"line 7: limits.aten.conv2d.arguments.stride.max: .*number"),
        ("max = 2", "min = 3, max = 2", r"line 7: .*min \(3\) is above max \(2\)"),
        ("# dtypes and limits of our chip", 'runtime = "onnx-runtime"', "mean 'onnxruntime'"),
        ('"int8"]', '"int8"', r"not valid TOML.*line 3"),
        (TEXT, "", "holds no settings"),
    ],
)
def test_a_mistake_gets_its_place_and_a_suggestion(tmp_path, old, new, message):
    with pytest.raises(InvalidOptions, match=message):
        parsed(tmp_path, TEXT.replace(old, new))


def test_files_that_cannot_be_read(tmp_path):
    with pytest.raises(InvalidOptions, match="did you mean 'onnxruntime'"):
        read_profile("onxruntime")
    with pytest.raises(InvalidOptions, match="save it as UTF-8"):
        parsed(tmp_path, TEXT.encode("utf-16"))
    with pytest.raises(InvalidOptions, match="'dtypes' is given twice"):
        parsed(tmp_path, '{"dtypes": [], "dtypes": ["int8"]}', "chip.json")
