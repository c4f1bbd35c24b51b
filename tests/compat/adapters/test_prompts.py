"""TRL's reward functions and environments, and verl's files."""

import json
import runpy
import sys

import pyarrow as pa
import pytest
from pyarrow import parquet

from helpers import ROOT, picture, user, write_files
from treadle.core.errors import ConfigError
from treadle.tokens.codec import ChatCodec

MINE = '''
import signal
import sqlite3

seen = []

def spy(**arguments):
    seen.append(arguments)
    return [1]

def digit(completions, **_):
    signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))  # As math-verify does.
    return [int(next(filter(str.isdigit, str(c)), 0)) for c in completions]

async def abstains(prompts, log_metric, **_):
    log_metric("asked", 1)
    return [None for _ in prompts]

def scalar(**_):
    return 1.0

def crashes(**_):
    return [1 / 0]

def scheduled(trainer_state, **_):
    return [trainer_state.global_step]

class Counter:
    made = 0

    def __init__(self):
        Counter.made += 1
        self._db = sqlite3.connect(":memory:")

    def reset(self, target=3, **_):
        self.target, self.count = target, 0
        return f" Count to {target}."

    def add(self, step: int) -> dict:
        """Adds to the count.

        Args:
            step: How much.
        """
        [self.count] = self._db.execute("select ? + ?", (self.count, step)).fetchone()
        return {"count": self.count}

    def get_reward(self):
        return float(self.count == self.target)

class Quiet:
    def reset(self, prompt):
        pass

    async def get_reward(self):
        return 0.25

BOTH = {"counter": Counter, "quiet": Quiet}

def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
    seen.append((data_source, solution_str, ground_truth, extra_info))
    right = ground_truth in solution_str
    return {"score": right * 0.5 + bonus, "acc": right, "pred": solution_str}
'''


def call(step):
    return f"<tool_call>{json.dumps({'name': 'add', 'arguments': {'step': step}})}</tool_call>"


def save(path, rows):
    path.parent.mkdir(exist_ok=True)
    parquet.write_table(pa.Table.from_pylist(rows), path)
    return str(path)


def verl_row(source, question, truth):
    return {
        "data_source": source,
        "prompt": [user(question)],
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": truth},
        "extra_info": {"index": 7},
    }


@pytest.fixture
def mine(tmp_path):
    return write_files(tmp_path, {"mine.py": MINE}) / "mine.py"


def names_in(file):
    [module] = (m for m in [*sys.modules.values()] if vars(m).get("__file__") == str(file))
    return vars(module)


async def test_trl_s_own_functions_give_what_they_give_in_trl(load, letters, tmp_path):
    from trl import rewards

    made = {
        "get_repetition_penalty_reward": {"ngram_size": 2},
        "get_soft_overlong_punishment": {"max_completion_len": 40, "soft_punish_cache": 30},
    }
    plain = ("accuracy_reward", "think_format_reward", "reasoning_accuracy_reward")
    keys = {name: f"trl.rewards:{name}" for name in plain}
    keys |= {
        name: {"name": f"trl.rewards:{name}", "args": made[name], "weight": 0.5} for name in made
    }
    rows = save(tmp_path / "a.parquet", [{"prompt": [user("1/3?")], "solution": r"$\frac{1}{3}$"}])
    env, totals = load(name="trl", dataset=rows, trl={"rewards": keys}), set()
    for reply in (
        "<think>\nso so so\n</think>\n\\boxed{\\frac{2}{6}}",
        "<think>\\boxed{\\frac13}",
        " <think>a</think>\\boxed{2}",
        "\\boxed{1/3}",
    ):
        record = await env.play(0, reply)
        batch = {
            "completions": [[{"role": "assistant", "content": reply}]],
            "completion_ids": [letters.encode_reply(reply)],
            "solution": [r"$\frac{1}{3}$"],
        }
        theirs = {name: getattr(rewards, name)(**batch)[0] for name in plain}
        halved = {name: getattr(rewards, name)(**made[name])(**batch)[0] for name in made}
        assert (theirs | halved).items() <= record.metrics.items()
        assert record.reward == pytest.approx(sum(theirs.values()) + sum(halved.values()) / 2)
        totals.add(record.reward)
    assert len(totals) == 4


async def test_a_plain_prompt_gets_plain_text_and_every_column(load, letters, mine, tmp_path):
    rows = write_files(tmp_path, {"a.jsonl": '{"prompt": "Hi"}\n{"prompt": "Ho", "level": 2}'})
    functions = {name: f"{mine}:{name}" for name in ("spy", "digit", "abstains")}
    env = load(name="trl", tasks=rows / "a.jsonl", trl={"rewards": functions})
    ids = letters.tokenizer.encode("a<|im_start|>4<|im_end|>")
    record = await env.play(0, ids)
    assert (record.reward, record.metrics["asked"], "abstains" in record.metrics) == (5, 1, False)
    expected = {"prompts": ["Hi"], "completions": ["a4"], "completion_ids": [ids], "level": [None]}
    assert {key: names_in(mine)["seen"][0][key] for key in expected} == expected


@pytest.mark.parametrize(
    ("name", "failure"),
    [
        ("abstains", "every reward function gave None"),
        ("scalar", "it gave 1.0 for one completion"),
        ("crashes", "mine.py, line"),
        ("scheduled", "no trainer_state.global_step"),
    ],
)
async def test_a_function_that_gives_no_reward_fails_the_episode(load, mine, name, failure):
    rows = save(mine.with_name("a.parquet"), [{"prompt": "Hi"}])
    record = await load(name="trl", dataset=rows, trl={"rewards": {"it": f"{mine}:{name}"}}).play(
        0, ""
    )
    assert record.reward is None and failure in record.failure


async def test_an_environment_factory_resets_lends_its_methods_and_rewards(load, mine):
    rows = save(mine.with_name("a.parquet"), [{"prompt": [user("Go.")], "target": 5}])
    keys = {"environment_factory": f"{mine}:Counter", "rewards": {"spy": f"{mine}:spy"}}
    env = load(name="trl", dataset=rows, trl=keys)
    right, wrong = (
        await env.play(0, call(2), call(3), "Done."),
        await env.play(0, call(5), call(1), ""),
    )
    assert (right.reward, right.metrics["Counter"], wrong.reward) == (2, 1, 1)
    [tool] = right.turns[0].tools
    assert tool["function"]["parameters"]["properties"]["step"]["description"] == "How much."
    seen = names_in(mine)["seen"][0]
    assert seen["prompts"] == [[user("Go. Count to 5.")]]
    said = [message["content"] for message in seen["completions"][0]]
    assert said == ["", "{'count': 2}", "", "{'count': 5}", "Done."]
    first, *rest = right.turns
    assert seen["completion_ids"] == [
        [*first.sampled_ids, *(id_ for turn in rest for id_ in turn.prompt_ids + turn.sampled_ids)]
    ]
    assert seen["environments"][0].made == 1


async def test_rows_choose_among_factories_and_one_needs_no_rows(load, mine):
    rows = [{"prompt": [user("Go.")], "environment": name} for name in ("quiet", "counter", "lost")]
    keys = {"environment_factory": f"{mine}:BOTH"}
    env = load(name="trl", dataset=save(mine.with_name("a.parquet"), rows), trl=keys)
    quiet = await env.play(0, "Hm.")
    assert (quiet.reward, quiet.turns[0].tools) == (0.25, [])
    assert (await env.play(1, call(3), "Done.")).reward == 1
    assert "not one of counter, quiet" in (await env.play(2)).failure
    alone = load(name="trl", generated=3, trl={"environment_factory": f"{mine}:Counter"})
    assert (len(alone.tasks), (await alone.play(2, call(3), "Done.")).reward) == (3, 1)


async def test_a_verl_folder_is_scored_and_split_as_it_is(load, mine, tmp_path):
    save(
        tmp_path / "gsm/train.parquet", [verl_row("mine", f"{n}+1?", str(n + 1)) for n in range(3)]
    )
    save(tmp_path / "gsm/test.parquet", [verl_row("other", "9+1?", "10")])
    score = {"name": f"{mine}:compute_score", "args": {"bonus": 0.125}}
    env = load(name="verl", dataset=str(tmp_path / "gsm"), verl={"compute_score": score})
    assert [(t.id, t.split, *t.tags) for t in env.tasks[2:]] == [
        ("2", None, "data_source=mine"),
        ("eval-0", "eval", "data_source=other"),
    ]
    record = await env.play(3, reply := "<think>9, so</think> 10")
    assert (record.reward, record.passed, record.report) == (0.625, True, f"pred: {reply}")
    extra = {"index": 7, "num_turns": 2, "rollout_reward_scores": {}}
    assert names_in(mine)["seen"] == [("other", reply, "10", extra)]


@pytest.mark.slow
async def test_verl_s_own_scorers_give_what_they_give_in_verl(load, gyms, tmp_path, monkeypatch):
    """Their package's `__init__` imports Ray and tensordict, so it is left out."""
    folder = next((ROOT / gyms).glob("lib/*/site-packages/verl"))
    for name in ("verl", "verl.utils"):
        monkeypatch.setitem(sys.modules, name, package := type(sys)(name))
        package.__path__ = [str(folder.parent / name.replace(".", "/"))]
    rows = [verl_row("openai/gsm8k", "?", "72"), verl_row("math_dapo", "?", "1/2")]
    env = load(name="verl", dataset=save(tmp_path / "a.parquet", rows))
    scorers = [
        runpy.run_path(folder / f"utils/reward_score/{n}.py") for n in ("gsm8k", "math_dapo")
    ]
    rewards = []
    for number, reply in [(0, "#### 72"), (0, "72"), (1, "Answer: 1/2"), (1, "Answer: 2")]:
        theirs = scorers[number]["compute_score"](
            reply, rows[number]["reward_model"]["ground_truth"]
        )
        rewards.append((await env.play(number, reply)).reward)
        assert rewards[-1] == (theirs["score"] if number else theirs)
    assert rewards == [1, 0, 1, -1]


@pytest.mark.parametrize(
    "content", ["See <image> this.", [{"type": "image"}, {"type": "text", "text": "Hm."}], "Hm."]
)
async def test_a_row_s_image_takes_its_place(load, mine, tiny_vision, content):
    row = verl_row("geo", content, "5") | {"images": [picture(0)]}
    rows = write_files(mine.parent, {"a.jsonl": json.dumps(row)}) / "a.jsonl"
    env = load(name="verl", tasks=rows, verl={"compute_score": f"{mine}:compute_score"})
    env.codec = ChatCodec.load(str(tiny_vision))
    [asked, _] = (await env.play(0, "5")).turns[0].messages
    assert asked["images"] == [{"at": 4 if "<image>" in content else 0, "url": picture(0)}]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"name": "trl"}, "name a function, or an environment"),
        ({"name": "trl", "trl": {"rewards": {"a": "digit"}}}, "should be file.py:name"),
        ({"name": "trl", "trl": {"rewards": {"a": "json:nothing"}}}, "rewards.a: cannot import"),
        ({"name": "trl", "trl": {"rewards": {"a": "json:loads"}}}, "env.dataset: trl needs a file"),
        ({"name": "trl", "trl": {"environment_factory": "builtins:dict"}}, "dict has no reset"),
        ({"name": "verl"}, "needs `pip install verl`"),
    ],
)
def test_a_mistake_is_named(load, keys, message, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("verl")]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(ConfigError, match=message):
        load(**keys)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["trl", "verl"])
def test_it_trains(takes_a_step, mine, name):
    rows = save(mine.with_name("a.parquet"), [verl_row("a", f"{n}?", str(n)) for n in range(1, 9)])
    own = {"rewards": {"digit": f"{mine}:digit"}, "compute_score": f"{mine}:compute_score"}
    key = "rewards" if name == "trl" else "compute_score"
    episodes = takes_a_step(
        name=name,
        dataset=rows,
        eval_dataset=save(mine.with_name("b.parquet"), [verl_row("a", "9?", "9")]),
        **{name: {key: own[key]}},
    )
    assert {e["task"] for e in episodes if e["split"] == "eval"} == {"eval-0"}
