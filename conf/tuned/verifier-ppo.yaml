steps: 40
rollouts: 32
batch_size: 32
lr: 2.0e-5
warmup_steps: 2
