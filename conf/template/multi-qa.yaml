# Write a context once, then all its questions and answers. Each answer ends with EOS, so sampling stops after one.
name: multi-qa
user_role: "Question"
assistant_role: "Answer"
system: "{system}\n"
prompt: "{user_role}: {instruction}\n{assistant_role}:"
prompt_with_input: "Context: {input}\n{user_role}: {instruction}\n{assistant_role}:"
followup: "\n{user_role}: {instruction}\n{assistant_role}:"
answer_prefix: " "
turn_end: "{eos}"
merge_by_input: true
