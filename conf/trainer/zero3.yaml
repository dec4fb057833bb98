# DeepSpeed, with the trained model's weights partitioned too.
zero_stage: 3
