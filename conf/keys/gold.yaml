when: during  # score the curve `during` training, `after` it when its memory is free, or `later` with task=score
