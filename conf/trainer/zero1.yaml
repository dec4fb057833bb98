# DeepSpeed, with the optimizer's state partitioned.
zero_stage: 1
