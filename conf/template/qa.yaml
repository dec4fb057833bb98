name: qa
system: "{system}\n"
prompt: "Question: {instruction}\nAnswer:"
prompt_with_input: "Context: {input}\nQuestion: {instruction}\nAnswer:"
turn_end: "\n"
