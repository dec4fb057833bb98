# A context once, then all of its questions and answers. Each answer ends with EOS, so sampling stops after one.
name: multi-qa
system: "{system}\n"
prompt: "Question: {instruction}\nAnswer:"
prompt_with_input: "Context: {input}\nQuestion: {instruction}\nAnswer:"
followup: "\nQuestion: {instruction}\nAnswer:"
answer_prefix: " "
turn_end: "{eos}"
merge_by_input: true
