path: null              # a file, a folder or a hub data set id; null: the built-in questions
eval_path: null         # held-out data; null: held out from `path`
prompt_tokens: null     # make a prompt of the first so many tokens of each plain text
min_length: 0           # drop records of fewer tokens
max_length: 2048        # most tokens in a prompt and its answer; never more than the model reads
max_prompt_length: 512  # what a prompt is cut to, for sampling or when its record is too long
overlong: cut           # cut, drop, or window: overlapping windows over plain text, and cut for the rest
truncation: keep_end    # the prompt gives way and keeps its end (keep_end) or start (keep_start); answer: it never does
stride: null            # tokens from one window's start to the next; null: half a window
ftfy: false             # repair mis-decoded text with ftfy
normal_form: NFC        # the Unicode form that ftfy leaves text in: NFC, NFKC, NFD, NFKD or null
wikitext_detokenize: false  # undo WikiText's spacing, as in "1 @,@ 000 ( about )"
