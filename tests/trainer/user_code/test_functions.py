import pickle
import subprocess
import sys

import pytest

from kilonet.errors import InputError
from kilonet.user_code import capture, handed
from kilonet.user_code.sources import MAX_BYTES


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return capture(f"{folder / next(iter(files))}:f")


PROJECT = {
    "my-code.py": "import numpy\nimport one\nimport pack.two\n\ndef f():\n    from bare.four import FOUR\n"
    "    return one.ONE, pack.two.TWO, pack.THREE, FOUR\n",
    "one.py": "import dataclasses\n\n@dataclasses.dataclass\nclass A:\n    x: 'int' = 1\n\nONE = A().x\n",
    "pack/__init__.py": "from .three import THREE\n",
    "pack/two.py": "from one import ONE\nTWO = 2 * ONE\n",
    "pack/three.py": "from . import two\nTHREE = two.TWO + 1\n",
    "bare/four.py": "FOUR = 4\n",
}


def test_a_function_runs_from_its_copy_with_the_modules_that_it_imports(tmp_path):
    function = write(tmp_path, PROJECT | {"unused.py": "", "numpy.py": "raise RuntimeError"})
    assert function.sources == PROJECT
    for name in PROJECT:
        (tmp_path / name).unlink()
    assert function.load()() == (1, 2, 3, 4)
    assert "one" not in sys.modules


def test_two_versions_of_a_module_stay_apart(tmp_path):
    first, second = (write(tmp_path, {"a.py": "from b import f", "b.py": f"f = {n}"}) for n in (1, 2))
    assert (first.load(), second.load()) == (1, 2)
    assert first.digest != second.digest


def test_capturing_runs_nothing(tmp_path):
    write(tmp_path, {"a.py": f"open({str(tmp_path / 'ran')!r}, 'w')"})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "text",
    [
        b"\xef\xbb\xbfdef f():\r\n    return '\xc3\xa9'\r\n",
        b"# coding: latin-1\ndef f():\n\t'A docstring.'\n\n\treturn '\xe9'  # a comment",
    ],
)
def test_how_a_file_is_saved_and_where_is_no_change(tmp_path, text):
    plain, other = write(tmp_path, {"a.py": "def f():\n    return 'é'\n"}), write(tmp_path, {"elsewhere/b.py": text})
    assert (other.load()(), other.digest) == ("é", plain.digest)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.py": "x = 1\ndef f(:\n"}, r"a\.py, line 2: SyntaxError"),
        ({"a.py": "import b", "b.py": "\n\n1 / 0"}, r"b\.py, line 3: ZeroDivisionError"),
        ({"a.py": "import sys\nsys.exit(3)"}, r"a\.py, line 2: SystemExit: 3"),
        ({"a.py": "def ff(): pass"}, r"a\.py:f: the file defines no 'f'; did you mean 'ff'"),
        ({"a.py": "from PIL import Image\ndef f():\n    Image.new('?', (1, 1))"}, r"a\.py, line 3: ValueError"),
        ({"a.py": "x = 1".encode("utf-16")}, r"a\.py: .*encod"),
        ({"a.py": "#" * (MAX_BYTES + 1)}, r"a\.py: larger than"),
    ],
)
def test_an_error_names_the_file_and_line(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        function = write(tmp_path, files)
        with function.blamed():
            function.load()()


def test_both_kinds_reach_another_process(tmp_path):
    factor = 7
    functions = write(tmp_path, PROJECT), handed(lambda: 6 * factor)
    script = "import pickle, sys; print([f.load()() for f in pickle.load(sys.stdin.buffer)])"
    result = subprocess.run([sys.executable, "-c", script], input=pickle.dumps(functions), capture_output=True)
    assert result.stdout.decode() == "[(1, 2, 3, 4), 42]\n", result.stderr
