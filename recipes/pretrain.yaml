trainer:
  max_epochs: 1
  gradient_clip_val: 1.0
  log_every_n_steps: 5
model:
  model: openai-community/gpt2
  weight_decay: 0.1
data:
  tokenizer: same-as-model
  seq_len: 1024
  batch_size: 8
