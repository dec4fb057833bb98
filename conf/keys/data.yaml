path: null              # a file, a folder or a hub data set id; null: the built-in questions
eval_path: null         # the data to evaluate on; null: hold out some prompts of `path`
prompt_tokens: null     # make a prompt of each plain text by taking this many tokens from its start
min_length: 0           # drop records that have fewer tokens than this
max_length: 2048        # the most tokens in a prompt and its answer together; the model's context length also applies
max_prompt_length: 512  # cut a prompt to this many tokens before sampling, or if its record exceeds max_length
overlong: cut           # for records that are too long: cut, drop, or window, which splits plain text and cuts the rest
truncation: keep_end    # a cut prompt keeps its end (keep_end) or its start (keep_start); answer: cut only answers
stride: null            # overlong=window: tokens from one window's start to the next; null: half a window
ftfy: false             # repair mis-decoded text with ftfy
normal_form: NFC        # the Unicode form that ftfy converts text to: NFC, NFKC, NFD, NFKD, or null for no conversion
wikitext_detokenize: false  # undo WikiText's spacing, as in "1 @,@ 000 ( about )"
