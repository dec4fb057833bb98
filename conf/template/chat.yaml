# The tokenizer's own chat template, or the Jinja file named by `file`.
name: chat
kind: chat
