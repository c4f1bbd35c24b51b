import pytest

from treadle.core.errors import RunError
from treadle.core.types import EpisodeRecord, Task, Trajectory, Turn
from treadle.store.audit import audit
from treadle.store.ledger import write_run
from treadle.store.queue import Queue
from treadle.store.scored import ScoredData, pack


@pytest.fixture
def ledger(tmp_path):
    with write_run(tmp_path) as ledger:
        ledger.open_generation({"model": "m"})
        ledger.add_tasks([(Task("a", "prompt"), "train")])
        yield ledger


def post(ledger, version=0, **fields):
    data = ScoredData(
        **{"tokens": [[5, 6, 7]], "masks": [[-100, -100, 7]], "scores": [1.0]} | fields
    )
    return Queue(ledger).post(pack(data), len(data.tokens), version, data.env_id)


def turn(parent, text, version=0):
    messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": text}]
    return Turn(parent, messages, [1], [ord(text)], [-0.5], version, 0.7, "stop")


def collect(ledger, *sessions):
    """A session that is None fails. The others score their place."""
    group, scores = ledger.open_group("a", len(sessions), ledger.next_draw(), 0), {}
    for slot, turns in enumerate(sessions):
        episode = ledger.start_episode(group.id, slot)
        if turns is None:
            ledger.end_episode(episode, EpisodeRecord([turn(None, "x")], failure="ours"))
        else:
            ledger.end_episode(episode, EpisodeRecord(turns, reward=0.0))
            scores[episode] = float(slot)
    ledger.close_group(group, scores)
    return group.id


def test_a_posted_group_keeps_its_fields_and_is_not_exact(ledger):
    fields = {"overrides": [{"a": 1}], "env_id": 0, "messages": [], "group_overrides": {}}
    group = ledger.group(post(ledger, 4, **fields))
    assert (group.task, group.exact, group.policy_version) == (None, False, 4)
    assert group.members[0].trajectories == [Trajectory([5, 6, 7], [0, 0, 1], None, [1.0] * 3, 4)]
    assert group.extra == {"overrides": [{"a": 1}], "env_id": 0}
    assert ledger.scored_data(group.id).messages == []
    assert ledger.has_results() and ledger.posted_groups() == [group.id]


@pytest.mark.parametrize(
    ("sent", "kept"),
    [([[1.0, 1.0, -0.5]], [0, 0, -0.5]), ([[1.0, 1.0, 1.0]], None), ([[-0.5]], None), ([], None)],
)
def test_only_a_sampler_s_logprobs_are_taken(ledger, sent, kept):
    [member] = ledger.group(post(ledger, inference_logprobs=sent)).members
    assert member.trajectories[0].logprobs == kept


def test_the_temperature_comes_from_the_first_place_that_names_one(ledger):
    places = {
        "overrides": [{"temperature": 0.1}],
        "generation_params": {"temperature": 0.2},
        "group_overrides": {"temperature": 0.3},
    }
    for name, expected in zip(list(places), (0.1, 0.2, 0.3), strict=True):
        [member] = ledger.group(post(ledger, **places)).members
        assert member.trajectories[0].temperatures == [expected] * 3
        del places[name]


def test_a_collected_group_has_a_sequence_for_each_branch_of_each_scored_episode(ledger):
    forked = [turn(None, "a"), turn(0, "b"), turn(0, "c")]
    group = collect(ledger, forked, None, [turn(None, "d")])
    data = ledger.scored_data(group)
    assert data.tokens == [[1, 97, 1, 98], [1, 97, 1, 99], [1, 100]]
    assert data.masks == [[-100, 97, -100, 98], [-100, -100, -100, 99], [-100, 100]]
    assert data.inference_logprobs == [[1, -0.5, 1, -0.5], [1, 1, 1, -0.5], [1, -0.5]]
    assert (data.scores, data.overrides) == ([0, 0, 2], [{"temperature": 0.7}] * 3)
    assert ["".join(m["content"] for m in chat) for chat in data.messages] == ["?a?b", "?a?c", "?d"]
    assert [waiting.sequences for waiting in Queue(ledger).waiting()] == [3]


def test_a_delivery_waits_for_its_own_trainer_s_acknowledgement_across_a_restart(tmp_path):
    with write_run(tmp_path) as ledger:
        ledger.open_generation({})
        delivery = Queue(ledger).deliver("one", [post(ledger), post(ledger)])
    with write_run(tmp_path) as ledger:
        queue = Queue(ledger)
        assert not queue.acknowledge("other", delivery.id) and not queue.unacknowledged("other")
        assert (queue.unacknowledged("one"), ledger.ready_groups()) == ([delivery], [])
        assert queue.acknowledge("one", delivery.id) and queue.acknowledge("one", delivery.id)
        assert (queue.unacknowledged("one"), queue.deliveries("one")) == ([], 1)
    assert audit(tmp_path).ok


def test_a_group_is_delivered_once_and_a_refused_delivery_changes_nothing(ledger):
    queue, first, second = Queue(ledger), post(ledger), post(ledger)
    delivery = queue.deliver("one", [first], "key")
    with pytest.raises(RunError, match="not ready"):
        queue.deliver("one", [second, first])
    assert (ledger.ready_groups(), queue.deliveries("one")) == ([second], 1)
    assert (queue.find("one", "key"), queue.unacknowledged("one")) == (delivery, [])


def test_a_reset_keeps_the_set_up_and_leaves_the_work_behind(ledger, tmp_path):
    queue = Queue(ledger)
    ledger.follow_outside_weights()
    ledger.set_note("job", "old")
    delivery = queue.deliver("one", [post(ledger)])
    ledger.start_episode(ledger.open_group("a", 1, 0, 0).id, 0)
    ledger.reset()
    assert (ledger.config(), ledger.splits()) == ({"model": "m"}, {"a": "train"})
    assert ledger.follows_outside_weights() and ledger.note("job", str) is None
    assert not queue.unacknowledged("one") and not queue.acknowledge("one", delivery.id)
    assert audit(tmp_path).problems == []


def test_only_a_generation_that_follows_outside_weights_takes_their_versions(ledger, tmp_path):
    collect(ledger, [turn(None, "a", version=41)])
    assert "never existed" in audit(tmp_path).problems[0]
    ledger.follow_outside_weights()
    assert audit(tmp_path).ok


@pytest.mark.parametrize(
    ("damage", "finding"),
    [
        ("DELETE FROM posts WHERE group_id = 3", "content is gone"),
        ("UPDATE groups SET state = 'ready' WHERE id = 1", "handed over"),
        ("UPDATE groups SET state = 'handed' WHERE id = 3", "handed over"),
        ("UPDATE groups SET state = 'ready', delivery = NULL WHERE id = 1", "more or fewer groups"),
        ("UPDATE tallies SET n = n + 1", "running totals"),
        ("DELETE FROM deliveries", "0 of the deliveries that were recorded, not 1"),
    ],
)
def test_the_audit_finds_damage_to_the_queue(ledger, tmp_path, damage, finding):
    Queue(ledger).deliver("one", [post(ledger), post(ledger)])
    post(ledger)
    ledger.db.executescript(f"PRAGMA foreign_keys = OFF; {damage}")
    assert finding in "\n".join(audit(tmp_path).problems)
