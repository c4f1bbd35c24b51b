environments:
  - env_name: geo3k
    env_image: treadle-geo3k
    dataset: ./problems.jsonl
    env_params:
      max_turns: 3
      bare_numbers: true
