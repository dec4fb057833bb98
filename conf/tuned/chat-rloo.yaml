steps: 200
rollouts: 64
lr: 3.0e-6
warmup_steps: 2
