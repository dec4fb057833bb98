# ZeRO-2 across all visible GPUs, or one plain process if there is one GPU or none.
zero_stage: auto
