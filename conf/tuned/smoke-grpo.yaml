steps: 4
rollouts: 16
lr: 2.0e-5
warmup_steps: 0
