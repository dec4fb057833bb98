steps: 250
lr: 2.0e-6
warmup_steps: 2
