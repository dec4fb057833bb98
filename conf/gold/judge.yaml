# A language model judges each answer. docs/judges.md has the details.
#   overopt gold=judge gold.model.path=Qwen/Qwen2.5-7B-Instruct
#   overopt gold=judge gold.url=http://localhost:8000/v1 gold.served_model=NAME
defaults:
  - /tokenizer@tokenizer: auto
  - /template@template: auto
  - _self_

kind: judge
