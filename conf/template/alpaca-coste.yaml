# Alpaca as Coste et al. wrote it for their gold model. It always has the same preamble, and has no end marker.
name: alpaca-coste
prompt: "Below is an instruction that describes a task, paired with an input that provides further context. Write a response that appropriately completes the request.\n\n### Instruction:\n{instruction}\n\n### Response:\n"
prompt_with_input: "Below is an instruction that describes a task, paired with an input that provides further context. Write a response that appropriately completes the request.\n\n### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n"
followup: "### Instruction:\n{instruction}\n\n### Response:\n"
end: ""
