environments:
  - env_name: sums
    dataset: ./sums.jsonl
    env_params:
      follow_up: Are you sure?
