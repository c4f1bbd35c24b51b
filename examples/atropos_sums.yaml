model: HuggingFaceTB/SmolLM2-135M-Instruct
atropos:
  file: atropos_sums.py
  options:
    max_batches_offpolicy: 1 # Sample no further ahead than one step.
train:
  steps: 10
  learning_rate: 3.0e-4
