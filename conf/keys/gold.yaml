when: during  # gold scores the curve `during` training, `after` it to save memory, or `later` when you run task=score
budget: null  # gold scores only this many of the curve's answers, after training; without a gold, people get a sheet
