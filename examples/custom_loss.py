"""An RL loss and advantages of your own. From the repository's folder, either of these runs them:

overopt experiment=smoke method=grpo method.loss=examples.custom_loss.cispo
python examples/custom_loss.py [OVERRIDES]
"""

import sys


def cispo(batch, highest=2.0):
    """CISPO (MiniMax, arXiv 2506.13585) caps each token's weight, where PPO would drop its gradient."""
    ratios = (batch.logprobs - batch.old_logprobs).exp().detach()
    losses = -ratios.clamp(max=highest) * batch.advantages * batch.logprobs  # [answers, tokens]
    return losses, {"capped": ratios > highest}


def centred(rollout):
    """Dr. GRPO's advantages (Liu et al., arXiv 2503.20783): each reward less its group's mean, and not rescaled."""
    groups = rollout.rewards.view(-1, rollout.group_size)
    return (groups - groups.mean(1, keepdim=True)).flatten()  # [answers]


if __name__ == "__main__":
    import overopt

    own = ["method.loss=custom_loss.cispo", "method.advantages=custom_loss.centred", "+method.arguments.highest=1.5"]
    print(overopt.run("experiment=smoke", "method=grpo", *own, *sys.argv[1:]))
