# DeepSpeed, with the optimizer's state and the gradients partitioned.
zero_stage: 2
