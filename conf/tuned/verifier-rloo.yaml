steps: 40
rollouts: 32
group_size: 8
lr: 2.0e-5
warmup_steps: 2
