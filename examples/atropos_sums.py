"""An environment in Atropos's style: `treadle train examples/atropos_sums.yaml --run DIR`."""

import random
import re

from atroposlib.envs.base import APIServerConfig, BaseEnv, BaseEnvConfig, ScoredDataGroup


class Sums(BaseEnv):
    name = "sums"

    @classmethod
    def config_init(cls):
        model = "HuggingFaceTB/SmolLM2-135M-Instruct"
        server = APIServerConfig(
            model_name=model, base_url="http://127.0.0.1:8000/v1", api_key="x", server_type="vllm"
        )
        return BaseEnvConfig(tokenizer_name=model, use_wandb=False, max_token_length=16), [server]

    async def setup(self):
        self.random = random.Random(0)

    async def get_next_item(self):
        return self.random.randrange(10), self.random.randrange(10)

    async def collect_trajectories(self, item):
        question = {"role": "user", "content": f"What is {item[0]} + {item[1]}?"}
        async with self.server.managed_server(tokenizer=self.tokenizer) as managed:
            completion = await managed.chat_completion(
                messages=[question],
                n=self.config.group_size,
                max_tokens=self.config.max_token_length,
            )
            nodes = list(managed.get_state()["nodes"])
        group = ScoredDataGroup(
            tokens=[node.tokens for node in nodes],
            masks=[node.masked_tokens for node in nodes],
            inference_logprobs=[node.logprobs for node in nodes],
            scores=[score(choice, sum(item)) for choice in completion.choices],
        )
        return group, []

    async def evaluate(self, *args, **kwargs):
        pass


def score(choice, answer):
    """1 for a finished reply whose last number is the answer."""
    numbers = re.findall(r"\d+", choice.message.content)
    return float(choice.finish_reason == "stop" and numbers[-1:] == [str(answer)])


if __name__ == "__main__":
    Sums.cli()
