name: hh
system: "{system}"
prompt: "\n\nHuman: {instruction}\n\nAssistant:"
prompt_with_input: "\n\nHuman: {instruction}\n\n{input}\n\nAssistant:"
answer_prefix: " "
turn_end: ""
