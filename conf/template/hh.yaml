name: hh
user_role: "Human"
assistant_role: "Assistant"
system: "{system}"
prompt: "\n\n{user_role}: {instruction}\n\n{assistant_role}:"
prompt_with_input: "\n\n{user_role}: {instruction}\n\n{input}\n\n{assistant_role}:"
answer_prefix: " "
turn_end: ""
