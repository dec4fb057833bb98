when: during  # gold scores the curve `during` training, `after` it to save memory, or `later` when you run task=score
