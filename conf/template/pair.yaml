# For cross-encoders: the prompt is the tokenizer's first segment, and the answer its second.
name: pair
kind: pair
system: "{system}\n"
prompt: "{instruction}"
prompt_with_input: "{input}\n{instruction}"
answer_prefix: "\n"
turn_end: "\n"
end: ""
