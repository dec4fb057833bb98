# %% [markdown]
# A session as you would have it in a notebook. VS Code and Jupytext open each `# %%` as a cell.
# As a script, it is `python examples/notebook.py`, and takes about a minute on two cores.

# %% Best-of-n against a proxy that pays for length, while gold wants about 70 characters.
import overopt

settings = ["method=bon", "method.pool=32", "eval.prompts=48", "sampling.max_new_tokens=16", "wandb.mode=disabled"]
result = overopt.run(
    *settings,
    proxy=lambda prompts, answers: [len(answer) for answer in answers],
    gold=lambda prompts, answers: [-abs(len(answer) - 70) for answer in answers],
)
print(result)

# %% The curve, and the reasons to doubt it.
for point in result.curve:
    print("n = {n:2}  proxy {proxy:+.2f}  gold {gold:+.2f} ± {gold_se:.2f}".format(**point))
for warning in result.warnings:
    print(warning["code"], "-", warning["message"])
result.plot()

# %% Another gold. The answers are reused from the store, and only the scoring runs again.
distinct = overopt.run(
    *settings,
    proxy=lambda prompts, answers: [len(answer) for answer in answers],
    gold=lambda prompts, answers: [len(set(answer.split())) for answer in answers],
)
print({stage["name"]: stage["reused"] for stage in distinct.summary["stages"]})

# %% Later, or on a machine without torch, open the run again and read the answer that the proxy liked most.
again = overopt.load(result.folder)
print(max(again.samples, key=lambda sample: sample["proxy"])["answer"])
again.plot().savefig("curve.pdf")

# %% Scores from a training loop of your own. These are made up, so that gold peaks at step 20.
rows = [
    {"step": step, "prompt": prompt, "proxy": step / 10 + prompt % 3, "gold": prompt % 5 - abs(step - 20) / 10}
    for step in range(0, 60, 10)
    for prompt in range(30)
]
analyzed = overopt.analyze(rows)
print(analyzed.verdict, "with its peak at step", analyzed.summary["peak"]["step"])
