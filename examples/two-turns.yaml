# A small model learns a job that takes two turns: read a note, then do what it says.
# Untrained, it never gets that far, so it first imitates a few demonstrations.
#   treadle train examples/two-turns.yaml --run runs/warm --set train.loss=sft --set train.group_size=1 --set train.steps=5
#   treadle train examples/two-turns.yaml --run runs/two-turns --from runs/warm/checkpoints/step-000005
model: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  kinds: [note]

agent:
  system_prompt: You are at a bash shell. Reply with one command and nothing else.
  max_turns: 2

sampling:
  max_tokens: 16

train:
  steps: 15
  group_size: 8
  groups_per_step: 4
  learning_rate: 1.0e-3
  lora:
    rank: 8
    alpha: 16
    targets: [q_proj, v_proj, o_proj, down_proj]
  tokens_per_pass: 1024

eval:
  tasks: 64
  every: 5

sandbox:
  command_timeout: 2
