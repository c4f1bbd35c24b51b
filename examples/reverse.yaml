model: HuggingFaceTB/SmolLM2-135M-Instruct
env:
  name: reverse.py:Reverse
sampling:
  max_tokens: 16
train:
  steps: 10
  learning_rate: 3.0e-4
