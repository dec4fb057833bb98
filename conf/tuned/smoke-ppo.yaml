steps: 4
rollouts: 16
batch_size: 8
lr: 2.0e-5
warmup_steps: 0
