# Train the proxy from the policy's own weights.
defaults:
  - /tokenizer@tokenizer: auto
  - /template@template: auto
  - _self_

model:
  path: ${model.path}
lr: 2.0e-5
