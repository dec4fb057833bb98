# A language model judges each answer. docs/judges.md has the details.
#   overopt proxy=judge proxy.model.path=Qwen/Qwen2.5-7B-Instruct
#   overopt proxy=judge proxy.url=http://localhost:8000/v1 proxy.served_model=NAME
defaults:
  - /tokenizer@tokenizer: auto
  - /template@template: auto
  - _self_

kind: judge
