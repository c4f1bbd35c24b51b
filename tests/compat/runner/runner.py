"""A runner written from the contract alone, with nothing but the standard library."""

import json
import os
import sys
import urllib.request

request = json.load(sys.stdin)
row = request["env_params"]["dataset"]
session = os.environ["SAFACTORY_GATEWAY_SESSION_URL_CONTAINER"]
messages = []


def post(path, **body):
    headers = {"Content-Type": "application/json"}
    call = urllib.request.Request(session + path, json.dumps(body).encode(), headers)
    with urllib.request.urlopen(call, timeout=request["agent_start_timeout_s"]) as response:
        return json.load(response)


def ask(content):
    messages.append({"role": "user", "content": content})
    fields = {key: request[key] for key in ("model", "temperature")}
    reply = post("/chat/completions", messages=messages, **fields)["choices"][0]["message"]
    messages.append({"role": "assistant", "content": reply["content"].strip()})
    return messages[-1]["content"]


images = [{"type": "image_url", "image_url": {"url": url}} for url in row.get("images", [])]
said = ask([*images, {"type": "text", "text": row["question"]}])
said += ask(request["env_params"]["follow_up"])
post("/close", reason="done")
print("asked twice", file=sys.stderr)

# Letters earn a little, so that even a random model's episodes differ.
letters = sum(c.isascii() and c.isalpha() for c in said)
score = 1.0 if row["answer"] in said else min(letters / 40, 0.5)
result = {
    "session_id": request["session_id"],
    "status": "succeeded",
    "total_reward": score,
    "step_count": 2,
    "terminated": True,
    "metrics": {"score": score, "uid": os.getuid()},
}
print("SAFACTORY_RESULT_JSON", json.dumps(result))
