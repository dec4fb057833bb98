steps: 60
lr: 4.0e-5
warmup_steps: 5
