name: oasst
system: "<|system|>{system}<|endoftext|>"
prompt: "<|prompter|>{instruction}<|endoftext|><|assistant|>"
prompt_with_input: "<|prompter|>{instruction}\n{input}<|endoftext|><|assistant|>"
turn_end: "<|endoftext|>"
end: "<|endoftext|>"
