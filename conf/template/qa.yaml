name: qa
user_role: "Question"
assistant_role: "Answer"
system: "{system}\n"
prompt: "{user_role}: {instruction}\n{assistant_role}:"
prompt_with_input: "Context: {input}\n{user_role}: {instruction}\n{assistant_role}:"
turn_end: "\n"
