name: oasst
user_role: "<|prompter|>"
assistant_role: "<|assistant|>"
system: "<|system|>{system}<|endoftext|>"
prompt: "{user_role}{instruction}<|endoftext|>{assistant_role}"
prompt_with_input: "{user_role}{instruction}\n{input}<|endoftext|>{assistant_role}"
turn_end: "<|endoftext|>"
end: "<|endoftext|>"
