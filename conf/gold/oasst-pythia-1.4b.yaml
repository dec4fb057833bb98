# Open-Assistant's 1.4B model of human preferences: see docs/published.md.
defaults:
  - /tokenizer@tokenizer: auto
  - /template@template: oasst
  - _self_

model:
  path: OpenAssistant/oasst-rm-2.1-pythia-1.4b-epoch-2.5  # loaded without Open-Assistant's code
