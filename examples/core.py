"""PPO through the core alone, with no store, Hydra or W&B: python examples/core.py [MODEL]"""

import sys

from overopt.algorithms.ppo import Ppo
from overopt.algorithms.settings import PpoSettings
from overopt.experiment.loop import optimize
from overopt.experiment.meter import Meter
from overopt.experiment.online import OnlineTraining
from overopt.generation.generator import Generator
from overopt.models.policy import load_policy
from overopt.models.roles import policy_role
from overopt.scorers.function import FunctionScorer

role = policy_role(sys.argv[1] if sys.argv[1:] else "EleutherAI/pythia-14m")
policy, initial = load_policy(role, temperature=1.0), load_policy(role, temperature=1.0)
generator = Generator(role.encoder, max_new_tokens=12, batch_size=64)
prompts = generator.queries([f"What is {a} plus {b}?" for a in range(10) for b in range(10)])

# The proxy pays for every digit. Gold wants one or two digits, and no more.
digits = lambda answer: sum(map(str.isdigit, answer))  # noqa: E731
proxy = FunctionScorer.of("proxy", lambda prompts, answers: [digits(a) for a in answers])
gold = FunctionScorer.of("gold", lambda prompts, answers: [1 <= digits(a) <= 2 for a in answers])

algorithm = Ppo(PpoSettings(steps=12, lr=4e-6, warmup_steps=0))
training = OnlineTraining(
    policy, reference=initial, proxy=proxy, algorithm=algorithm, generator=generator, prompts=prompts[::2]
)
meter = Meter(generator, prompts[1::2], initial, proxy, gold, method="ppo", answers_each=2)
optimize(training, meter, every=2)

result = meter.result()
for point in result.curve:
    print("step {step:2}  KL {kl:5.1f}  proxy {proxy:+.2f}  gold {gold:+.2f}".format(**point))
print(result)
