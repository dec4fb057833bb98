# DeepSpeed ZeRO-2, which divides the optimizer's state and the gradients among the ranks.
zero_stage: 2
