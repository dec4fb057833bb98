path: null        # a hub id or a folder; null: the model's own
bos_token: null   # set the BOS token, adding it if it is new
eos_token: null   # set the EOS token, adding it if it is new
pad_token: null   # set the pad token, adding it if it is new; overopt itself needs none
extra_tokens: []  # further tokens to add
add_bos: null     # start every text with BOS; null: only if the tokenizer does so, or if you set bos_token
