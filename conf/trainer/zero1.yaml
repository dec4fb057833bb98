# DeepSpeed ZeRO-1, which divides the optimizer's state among the ranks.
zero_stage: 1
