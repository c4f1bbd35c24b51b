import math
import re
from collections import Counter

import pytest
from PIL import ImageOps

from treadle import grade_math
from treadle.core.errors import ConfigError
from treadle.core.images import open_image
from treadle.envs.geo3k.generator import KINDS, Problem, generate

FORMULAS = {
    "side": lambda width, height: height,
    "perimeter": lambda width, height: width + height + width + height,
    "angle": lambda left, right: 180 - (left + right),
    "hypotenuse": math.hypot,
    "sector": lambda radius, degrees: radius**2 * math.radians(degrees) / 2,
    "shaded": lambda width, height: width * height - math.pi * (height / 2) ** 2,
}


def test_the_seed_fixes_the_problems_and_their_drawings():
    first = generate(12, 1)
    assert first == generate(30, 1)[:12] != generate(12, 2)
    assert [problem.kind for problem in first] == [*KINDS, *KINDS]
    assert first[0].row() == generate(1, 1)[0].row()


def test_no_problem_or_drawing_is_repeated():
    problems = generate(100_000, 0)
    assert len({problem.id for problem in problems}) == len(problems) > 15_000
    assert len({problem.row()["images"][0] for problem in generate(20, 0, ["side"])}) == 20


def test_the_easiest_kind_cannot_be_answered_from_its_text():
    problems = generate(2000, 0, ["side"])
    [question] = {problem.problem for problem in problems}
    assert question.startswith("<image>") and not re.search(r"\d", question)
    assert max(Counter(problem.answer for problem in problems).values()) < 0.02 * len(problems)


@pytest.mark.parametrize("kind", KINDS)
def test_answers_are_right(kind):
    for problem in generate(10, 0, [kind]):
        value = FORMULAS[kind](*problem.numbers)
        assert grade_math(f"\\boxed{{{value:.4f}}}", problem.answer), problem
        assert not grade_math(f"\\boxed{{{value + 0.01:.4f}}}", problem.answer), problem


@pytest.mark.parametrize("kind", KINDS)
def test_drawings_fit_their_sheet(kind):
    cases = list(KINDS[kind].cases())
    for numbers in (min(cases), max(cases), min(cases, key=sum), max(cases, key=lambda c: c[::-1])):
        row = Problem(kind, numbers).row()
        image = open_image(row["images"][0])
        left, top, right, bottom = ImageOps.invert(image).getbbox()
        assert list(row) == ["id", "problem", "answer", "images"] and image.size == (512, 512)
        assert min(left, top, 512 - right, 512 - bottom) > 0 and right - left > 150


def test_an_unknown_kind_is_named():
    with pytest.raises(ConfigError, match="no kind 'sides'; did you mean side"):
        generate(1, 0, ["sides"])
