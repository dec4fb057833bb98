steps: 200
rollouts: 64
batch_size: 32
lr: 3.0e-6
warmup_steps: 2
