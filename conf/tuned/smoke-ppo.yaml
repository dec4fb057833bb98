steps: 4
rollouts: 16
batch_size: 8
