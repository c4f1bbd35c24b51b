# A small vision-language model learns to read a length off a drawn figure, on a CPU.
#   treadle train examples/geo3k.yaml --run runs/geo3k
# The control, which cannot learn: add --set env.geo3k.blank_images=true
model: HuggingFaceTB/SmolVLM-256M-Instruct

env:
  name: geo3k
  kinds: [side]
  geo3k:
    checks: 1
    bare_numbers: true # This model writes no \boxed{}.

template:
  images: {do_image_splitting: false}

sampling:
  max_tokens: 16

train:
  steps: 10
  group_size: 8
  groups_per_step: 4
  skip_equal_scores: false # Looking for other groups would cost two seconds an image.
  learning_rate: 1.0e-3
  lora:
    rank: 8
    alpha: 16
    targets: [q_proj, v_proj, o_proj, down_proj]
  tokens_per_pass: 1024

eval:
  tasks: 64
  every: 0
