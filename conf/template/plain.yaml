# The text as it stands, for data that is formatted already.
name: plain
system: "{system}\n"
prompt: "{instruction}"
prompt_with_input: "{instruction}\n{input}"
turn_end: "\n"
