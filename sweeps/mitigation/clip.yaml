# @package _global_
# PPO on a reward with a ceiling and a floor.
proxy:
  shaping: clip
  clip_at: 1.5
report:
  label: clipped reward
