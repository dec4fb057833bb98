# ZeRO-3, which here keeps the weights and the optimizer's state in the CPU's memory between their uses.
zero_stage: 3
offload: true
