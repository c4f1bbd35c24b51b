# Drawn geometry problems for slime, which names the model, the engine and the sampling.
env:
  name: geo3k
  geo3k:
    checks: 1

rollout:
  concurrency: 256
