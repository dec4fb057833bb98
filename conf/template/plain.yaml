# Write the text without role markers, for data that is already formatted.
name: plain
system: "{system}\n"
prompt: "{instruction}"
prompt_with_input: "{instruction}\n{input}"
turn_end: "\n"
