import difflib

import pytest

from treadle.agents.tools.edits import apply_hunk, diff, new_file, parse_patch, replace
from treadle.agents.tools.workspace import ToolError

CODE = "def f():\n    return 1\n\ndef g():\n    return 1\n"


@pytest.mark.parametrize(
    ("text", "old", "new", "edited"),
    [
        ("a b\na  b\n", "a b", "c", "c\na  b\n"),
        ("x\n  a  =  1 \ny\n", "a = 1\n", "a = 2\n", "x\n  a = 2\ny\n"),
        ("\tif a:\n\t\tb\n", "if a:\n  b", "if c:\n  b\n\n  d", "\tif c:\n\t\tb\n\n\t\td\n"),
        ("a\r\nb\r\nc\r\n", "a\nb", "a\nx\ny", "a\r\nx\r\ny\r\nc\r\n"),
        ("a\n b\nc", "b \n", "", "a\nc"),
    ],
)
def test_a_replacement_forgives_white_space_and_keeps_the_file_s(text, old, new, edited):
    assert replace(text, old, new, everywhere=False) == edited


def test_a_replacement_is_made_everywhere_only_when_asked():
    for old in ("return 1", "return   1"):
        with pytest.raises(ToolError, match="2 places"):
            replace(CODE, old, "pass", everywhere=False)
        assert replace(CODE, old, "pass", everywhere=True) == CODE.replace("return 1", "pass")


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("", "a", "empty"),
        ("f", "f", "same"),
        ("def h():", "", "not in"),
        ("e", "e" * 10**6, "grow"),
        ("return  1", "e" * 2**20, "grow"),
    ],
    ids=lambda text: text[:8],
)
def test_a_replacement_that_cannot_be_made(old, new, problem):
    with pytest.raises(ToolError, match=problem):
        replace(CODE, old, new, everywhere=True)


def patched(text, hunks):
    [section] = parse_patch(f"*** Update File: f\n{hunks}")
    for hunk in section.hunks:
        text = apply_hunk(text, hunk)
    return text


@pytest.mark.parametrize(
    ("hunks", "edited"),
    [
        ("@@ def g(): @@\n-    return 1\n+    pass\n", CODE.removesuffix("return 1\n") + "pass\n"),
        (
            "@@ def f\n-return 1\n+pass\n\n@@\n-def g():\n+def h():",
            "def f():\n    pass\n\ndef h():\n    return 1\n",
        ),
        ("     return 1\n\n-def g():\n+def h():\n*** End Patch\n+no", CODE.replace("g(", "h(")),
        ("@@ def f(): @@\n+    a", CODE.replace("f():\n", "f():\n    a\n")),
        ("+end\n\\ No newline at end of file", CODE + "end\n"),
    ],
)
def test_where_a_hunk_goes(hunks, edited):
    assert patched(CODE, hunks) == edited


@pytest.mark.parametrize(
    ("hunks", "problem"),
    [
        ("-    return 1", "2 places"),
        ("-return", "0 places"),
        ("@@ def h(): @@\n+    a", "no place"),
        ("*** Rename File: a", "is not an Update"),
        ("*** Move File: a", "from -> to"),
        ("*** Add File:", "expected"),
    ],
)
def test_a_faulty_patch(hunks, problem):
    with pytest.raises(ToolError, match=problem):
        patched(CODE, hunks)


def test_an_added_file_loses_no_line():
    def added(lines):
        [section] = parse_patch(f"*** Add File: f\n{lines}\n*** End Patch")
        return new_file(section.hunks)

    assert (added(""), added("+a\n\n+b\n")) == ("", "a\n\nb\n")
    for lines in ("a", "+a\n b", "+a\n- b"):
        with pytest.raises(ToolError, match=r"does not start with \+"):
            added(lines)


def test_a_diff_has_the_file_s_own_line_numbers_and_a_bound():
    before = [f"{n}\n" for n in range(5000)]
    after = [*before[:3000], "x\n", *before[3002:3020], *before[3021:]]
    expected = "".join(difflib.unified_diff(before, after, "a/f", "b/f"))
    assert diff("f", "".join(before), "".join(after)) == expected
    assert "too many lines" in diff("f", "".join(before), "".join(before[::-1]))
