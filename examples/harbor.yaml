# A folder of Harbor tasks, such as Endless Terminals', at sizes that a CPU can run:
#   treadle train examples/harbor.yaml --run runs/harbor --set env.tasks=FOLDER
model: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  # So small a model solves next to no real task. Partial credit and a few generated tasks give
  # it something to learn from; drop both for a capable model.
  reward: partial
  generated: 12
  kinds: [delete, rename, folder]

agent:
  examples:
    - task: Show the file todo.txt.
      command: cat todo.txt
  max_turns: 2

sampling:
  max_tokens: 48

train:
  steps: 3
  group_size: 4
  groups_per_step: 8
  learning_rate: 1.0e-4

sandbox:
  command_timeout: 10
  max_output: 1024
