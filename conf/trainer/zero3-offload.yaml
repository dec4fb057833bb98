# ZeRO-3, with weights and optimizer in the CPU's memory between their uses.
zero_stage: 3
offload: true
