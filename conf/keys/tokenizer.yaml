path: null        # a hub id or a folder; null: the model's own
bos_token: null   # set the BOS token, adding it if it is new
eos_token: null   # set the EOS token, adding it if it is new
pad_token: null   # set the pad token, adding it if it is new; none is needed
extra_tokens: []  # further tokens to add
add_bos: null     # start every text with BOS; null: if the tokenizer does, or bos_token is set
