import subprocess
import sys

import pytest
from releases import Environment


@pytest.mark.parametrize(
    "source,counts",
    [
        ("def test(): assert False", True),
        ("def test(): pass", False),
        ("import missing_module", False),
        ("def test(missing_fixture): pass", False),
    ],
)
def test_only_a_failed_test_counts_as_failing_without_a_patch(tmp_path, source, counts):
    class Here(Environment):
        def __init__(self):
            pass

        def run(self, *arguments):
            command = [sys.executable, "-m", *arguments]
            return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    (tmp_path / "test_it.py").write_text(source)
    assert Here().test("test_it.py", "-x", should_pass=False)[0] == counts
