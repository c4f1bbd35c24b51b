import io
import json
import subprocess
import sys

import pytest

from helpers import ROOT, TOOLS, cli, result, scripted, user
from treadle.core.types import EpisodeRecord, Task, Turn, trajectories
from treadle.exports.write import write as export
from treadle.gateway.call import SamplingSettings
from treadle.gateway.session import Session
from treadle.store.ledger import write_run

HARBOR = ROOT / ".cache" / "harbor"
VALIDATE = """
import sys
from harbor.models.trajectories import Trajectory
print(len([Trajectory.model_validate_json(line) for line in sys.stdin]))
"""
START = [{"role": "system", "content": "Work."}, user("Go.")]


def call(command):
    called = {"name": "terminal", "arguments": {"command": command}}
    return f"<tool_call>{json.dumps(called)}</tool_call>"


@pytest.fixture
def ledger(tmp_path):
    with write_run(tmp_path) as ledger:
        ledger.open_generation({"model": "m"})
        ledger.add_tasks([(Task("t", "Go."), "train")])
        yield ledger


@pytest.fixture
def exported(tmp_path):
    def exported(form, min_reward=None):
        export(tmp_path, form, "train", min_reward, output := io.BytesIO())
        return [json.loads(line) for line in output.getvalue().splitlines()]

    return exported


@pytest.fixture
def play(codec):
    seeds = iter(range(1000))

    async def play(reward, *replies, output="ok", start=START):
        """An episode in which each call is answered with `output`."""
        session = Session(scripted(codec, replies), SamplingSettings(), next(seeds))
        messages = list(start)
        while len(session.turns) < len(replies):
            reply = await session.chat(messages, TOOLS)
            results = [result(output) | {"tool_call_id": c.id} for c in reply.tool_calls]
            messages += [reply.message, *(results or [user("More.")])]
        return EpisodeRecord(session.turns, reward, passed=reward == 1)

    return play


def add_group(ledger, *records, scores=None):
    group = ledger.open_group("t", len(records), ledger.next_draw(), 0)
    ids = [ledger.start_episode(group.id, slot) for slot in range(len(records))]
    for id_, record in zip(ids, records, strict=True):
        ledger.end_episode(id_, record)
    scores = scores or [record.reward for record in records]
    ledger.close_group(group, {i: s for i, s in zip(ids, scores, strict=True) if s is not None})


def rewards(pairs):
    return [(pair["chosen_reward"], pair["rejected_reward"]) for pair in pairs]


def roles(messages):
    return " ".join(message["role"] for message in messages)


async def test_pairs_stay_within_a_group_and_use_no_episode_twice(ledger, play, exported):
    failed = EpisodeRecord([], failure="the engine is down")
    add_group(ledger, failed, *[await play(r, f"I get {r}.") for r in (0.5, 0, 1, 0.25, 0.75)])
    add_group(ledger, await play(0, "a"), await play(0, "b"))
    add_group(ledger, await play(1, "long"), await play(1, "short"), scores=[0.1, 0.9])
    pairs = exported("dpo")
    assert rewards(pairs) == [(1, 0), (0.75, 0.25), (1, 1)]
    assert (pairs[0]["prompt"], pairs[0]["tools"]) == (START, TOOLS)
    assert [pair["chosen"][0]["content"] for pair in pairs] == ["I get 1.", "I get 0.75.", "short"]
    assert rewards(exported("dpo", min_reward=1)) == [(1, 0), (1, 1)]


async def test_a_pair_parts_at_the_first_reply_that_differs(ledger, play, exported):
    look = call("ls")
    add_group(ledger, await play(1, look, call("touch a"), "Done."), await play(0, look, "No."))
    add_group(ledger, await play(1, look, "Yes.", output="a"), await play(0, look, "No."))
    add_group(ledger, await play(1, "<think>a</think>b"), await play(0, "b"))
    late, early, thought = exported("dpo")
    assert roles(late["prompt"]) == "system user assistant tool"
    assert (roles(late["chosen"]), roles(late["rejected"])) == (
        "assistant tool assistant",
        "assistant",
    )
    assert late["chosen"][0]["tool_calls"][0]["function"]["arguments"] == {"command": "touch a"}
    assert early["prompt"] == START and roles(early["rejected"]) == "assistant tool assistant"
    assert thought["chosen"][0]["reasoning_content"] == "a"


async def test_episodes_that_show_no_preference_make_no_pair(ledger, play, tmp_path):
    replies = call("ls"), "Done."
    add_group(ledger, await play(1, *replies, output="lucky"), await play(0, *replies))
    add_group(ledger, await play(1, "a"), await play(0, "b", start=[START[0], user("Other.")]))
    done = cli("export", tmp_path, "--format", "DPO")
    assert (done.returncode, done.stdout) == (0, "") and "beat another" in done.stderr


@pytest.fixture
async def varied(ledger, play, codec):
    """A tool episode, a forked session whose client renames calls, and replies without ids."""
    example = [START[0], user("Say hi."), {"role": "assistant", "content": "hi"}, START[1]]
    replies = "<tool_call>{", f"<think>Hmm.</think>{call('ls')}{call('pwd')}", "Done."
    record = await play(1, *replies, start=example)
    add_group(ledger, record)

    session = Session(scripted(codec, [call("ls"), "one", "two"]), SamplingSettings(), 0)
    message = (await session.chat(START, TOOLS)).message
    for output in "ab":
        await session.chat([*START, message, result(output)], TOOLS)
    ledger.append_turns("forked", session.turns)

    messages = [result("stray"), user("Go."), {"role": "assistant", "content": ""}]
    ledger.append_turns("relayed", [Turn(None, messages, [], [], None, 0, 1.0, "stop")])
    return record


async def test_a_trajectory_has_what_the_model_saw_and_sampled(varied, exported):
    line, *_ = exported("atif")
    steps = line["steps"]
    assert " ".join(s["source"] for s in steps) == "system user agent user agent user agent agent"
    assert [n for n, step in enumerate(steps) if step.get("is_copied_context")] == [2]
    assert (line["agent"]["model_name"], line["agent"]["tool_definitions"]) == ("m", TOOLS)
    assert (line["extra"]["reward"], line["extra"]["task"]) == (1, "t")
    calls, results = steps[6]["tool_calls"], steps[6]["observation"]["results"]
    assert [c["arguments"]["command"] for c in calls] == ["ls", "pwd"]
    assert [c["tool_call_id"] for c in calls] == [r["source_call_id"] for r in results]
    assert steps[6]["reasoning_content"] == "Hmm."
    [path], last = trajectories(varied.turns), steps[-1]["metrics"]
    assert last["prompt_token_ids"] + last["completion_token_ids"] == path.tokens
    assert len(last["logprobs"]) == last["completion_tokens"]
    assert line["final_metrics"]["total_completion_tokens"] == sum(path.loss_mask)


async def test_each_branch_of_a_session_is_a_trajectory(varied, exported):
    _, first, second, relayed = exported("atif")
    assert [first["trajectory_id"], second["trajectory_id"]] == ["forked/1", "forked/2"]
    shared = first["steps"][2], second["steps"][2]
    assert [step.get("is_copied_context") for step in shared] == [None, True]
    assert shared[1]["observation"]["results"] == [
        {"source_call_id": shared[1]["tool_calls"][0]["tool_call_id"], "content": "b"}
    ]
    assert "metrics" not in relayed["steps"][-1]


@pytest.mark.slow
async def test_harbor_s_own_models_accept_the_trajectories(varied, tmp_path):
    if not HARBOR.exists():
        pytest.fail("Harbor is missing; `make test` installs it")
    lines = cli("export", tmp_path, "--format", "atif").stdout
    command = [sys.executable, "-c", VALIDATE]
    assert subprocess.check_output(command, input=lines, text=True, cwd=HARBOR) == "4\n"
