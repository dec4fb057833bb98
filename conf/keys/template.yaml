name: custom             # shown in messages
kind: text               # text: the strings below; pair: two segments, for cross-encoders; chat: Jinja
system: "{system}\n\n"   # a system message; {bos} and {eos} work in every string
prompt: null             # a user turn, with {instruction}
prompt_with_input: null  # a user turn that has an input or context, with {instruction} and {input}
followup: null           # a later user turn; null: as `prompt`
user_role: null          # the name that {user_role} writes, or that a chat template is given
assistant_role: null     # the same for {assistant_role}
separator: ""            # written between each user turn and its answer, outside the loss
answer_prefix: ""        # put before an answer that doesn't start with white space
turn_end: "\n\n"         # after an earlier answer of a conversation
end: "{eos}"             # after the final answer; sampling stops on it
scorer_end: null         # after the final answer, for a reward model; null: as `end`
merge_by_input: false    # join neighbouring demonstrations with one context into one conversation
file: null               # kind=chat: a Jinja file; null: the tokenizer's own template
jinja: null              # kind=chat: the Jinja text itself, in place of a file
arguments: {}            # kind=chat: its variables, as in +template.arguments.enable_thinking=false
date: null               # kind=chat: the day that it takes for today, as YYYY-MM-DD; null: 2024-07-26
