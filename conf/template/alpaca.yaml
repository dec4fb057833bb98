name: alpaca
prompt: "Below is an instruction that describes a task. Write a response that appropriately completes the request.\n\n### Instruction:\n{instruction}\n\n### Response:"
prompt_with_input: "Below is an instruction that describes a task, paired with an input that provides further context. Write a response that appropriately completes the request.\n\n### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:"
followup: "### Instruction:\n{instruction}\n\n### Response:"
scorer_end: ""  # AlpacaFarm's reward models read no EOS
