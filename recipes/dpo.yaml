trainer:
  max_epochs: 1
  gradient_clip_val: 1.0
  log_every_n_steps: 5
model:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  tokenizer: same-as-model
  packing: true
  batch_size: 4
