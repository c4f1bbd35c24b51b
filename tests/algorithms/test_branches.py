import random

import numpy as np
import pytest

from treadle.algorithms.estimator import Estimator
from treadle.algorithms.example import TOOL_OUTPUT
from treadle.algorithms.objective import Objective
from treadle.algorithms.settings import AlgorithmSettings
from treadle.core.types import Group, Member, Skip, Turn, trajectories


def member(id_, score, turns, origin=None, at=0):
    turns = [
        Turn(
            n - 1 if n else None,
            [{"role": "user", "content": str(n)}, {"role": "assistant", "content": ""}],
            [1, 2],
            [3],
            [-1.0],
            policy_version=0 if n < at else 9,
            temperature=1.0,
            finish_reason="stop",
            replayed=n < at,
        )
        for n in range(turns)
    ]
    return Member(score, score, score >= 1, list(trajectories(turns)), turns, id_, origin)


def z(value, among):
    return (value - np.mean(among)) / (np.std(among) + 1e-4)


@pytest.mark.parametrize("seed", range(10))
def test_the_gradient_is_that_of_tree_grpo_on_whole_trajectories(seed):
    """There, each leaf's advantage multiplies every node above it."""
    chance, members, leaves = random.Random(seed), [], []
    for root in (1, 2, 3):
        members.append(member(root, chance.random(), length := chance.randint(2, 5)))
        leaves.append((root, members[-1].score, nodes := [(root, n) for n in range(length)]))
        for id_ in range(10 * root, 10 * root + chance.randint(0, 3)):
            at = chance.randrange(1, length)
            members.append(member(id_, chance.random(), end := at + chance.randint(1, 3), root, at))
            leaves.append(
                (root, members[-1].score, nodes[:at] + [(id_, n) for n in range(at, end)])
            )
    expected = {}
    for root, score, nodes in leaves:
        within = z(score, [other for tree, other, _ in leaves if tree == root])
        for node in nodes:
            expected[node] = expected.get(node, 0) + within + z(score, [s for _, s, _ in leaves])

    found = []
    for example in Objective(AlgorithmSettings(branches=2)).examples(Group(1, "t", members, 0)):
        path, id_ = example.trajectory, members[example.episode].id
        each = np.broadcast_to(example.advantage, len(path.tokens))
        found += [
            ((id_, n), a) for n, a, m in zip(path.turns, each, path.loss_mask, strict=True) if m
        ]
        assert path.policy_version == 9
    assert len(found) == len(expected) and dict(found) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["centered", "standardized", "maxrl", "returns", "gigpo", "tree"])
def test_branches_of_a_success_meet_only_each_other(name):
    settings = AlgorithmSettings(advantage=name)
    failed = [member(1, 0, 3), member(2, 0, 3)]
    *own, better, worse = Estimator(settings)(
        [*failed, member(3, 1, 3, 99, 2), member(4, 0, 3, 99, 2)]
    )
    assert not np.any(own) and better[-1] > 0 > worse[-1]
    easy = [*failed, member(3, 1, 3, 99, 2), member(4, 1, 3, 99, 2)]
    assert Objective(settings).examples(Group(1, "t", easy, 0)) == Skip.NO_VARIANCE


def test_a_start_that_leads_to_passes_is_credited_although_its_episode_failed():
    group = [member(1, 0, 3), member(2, 0, 3), member(3, 1, 3, 1, 1), member(4, 1, 3, 1, 2)]
    found = Estimator(AlgorithmSettings(advantage="centered"))(group)
    assert found == [[0.5, 0, -0.5], [-0.5], [0.5], [0.5]]


def test_the_positive_loss_covers_the_prefix_of_a_branch_that_passed():
    group = [member(1, 0, 3), member(2, 1, 3, 1, 2)]
    found = Estimator(AlgorithmSettings(advantage="none", positive_loss=2))(group)
    assert found == [[2, 2, 0], [2]]


def test_a_prefix_counts_in_the_length_penalty_and_not_in_echo():
    settings = AlgorithmSettings(advantage="centered", length_penalty=1, tool_output_loss=1)
    group = Group(1, "t", [member(1, 0, 4), member(2, 0, 4, 1, 2)], 0)
    origin, branch = Objective(settings).examples(group)
    assert not np.any(origin.advantage) and not np.any(branch.advantage)
    assert sum(origin.columns[TOOL_OUTPUT]) == 6
    assert branch.trajectory.loss_mask == [0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1]
