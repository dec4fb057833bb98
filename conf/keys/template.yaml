name: custom             # the name that messages call this template by
kind: text               # text: use the strings below; pair: write two segments, for cross-encoders; chat: use Jinja
system: "{system}\n\n"   # a system message; {bos} and {eos} work in every string
prompt: null             # a user turn, with {instruction}
prompt_with_input: null  # a user turn that has an input or context, with {instruction} and {input}
followup: null           # a user turn after the first; null: the same as `prompt`
user_role: null          # the text that {user_role} stands for, or the user's role name in a chat template
assistant_role: null     # the text that {assistant_role} stands for, or the assistant's role name in a chat template
separator: ""            # written between each user turn and its answer; it doesn't count for the loss
answer_prefix: ""        # written before an answer that doesn't start with white space
turn_end: "\n\n"         # written after each answer of a conversation except the final one
end: "{eos}"             # written after the final answer; sampling stops on it
scorer_end: null         # written instead of `end` for a reward model; null: the same as `end`
merge_by_input: false    # join neighbouring demonstrations that have the same context into one conversation
file: null               # kind=chat: a Jinja file; null: the tokenizer's own template
jinja: null              # kind=chat: the Jinja text itself, in place of a file
arguments: {}            # kind=chat: variables for the template, as in +template.arguments.enable_thinking=false
date: null               # kind=chat: the date that the template writes as today's, as YYYY-MM-DD; null: 2024-07-26
