# DeepSpeed, with the weights partitioned too.
zero_stage: 3
