# One process, without DeepSpeed.
zero_stage: null
