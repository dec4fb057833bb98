steps: 4
batch_size: 16
warmup_steps: 0
