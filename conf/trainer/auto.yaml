# ZeRO-2 across all visible GPUs, or one plain process where there is none.
zero_stage: auto
