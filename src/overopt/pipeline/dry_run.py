"""What a run would build and reuse, and in how much memory. It downloads nothing."""

from collections.abc import Callable

from overopt.config import Config
from overopt.console import note
from overopt.errors import HubError
from overopt.pipeline.launch import settle
from overopt.pipeline.plans.outline import outline
from overopt.pipeline.stage import Stage
from overopt.pipeline.store import Store
from overopt.pipeline.warnings import Lookout
from overopt.sources import without_downloads


def list_stages(plan: Callable[[], Stage], config: Config) -> None:
    lookout = Lookout(config)
    try:
        with without_downloads():
            actions = _actions(plan(), config, lookout)
    except HubError as error:
        setting = str(error).partition(":")[0]
        note(f"{setting} is neither here nor downloaded yet, so the stages follow from the settings, unchecked.")
        actions = dict.fromkeys(outline(config), "build")
    for name, action in actions.items():
        print(f"{name:<14} {action}")


def _actions(final: Stage, config: Config, lookout: Lookout) -> dict[str, str]:
    existing = Store(config.store).survey(final, config.trainer)
    lookout.expect(final, existing, with_final=True)
    actions = {
        stage.name: f"reuse  {existing[stage].key}" if stage in existing else "build" for stage in final.lineage()
    }
    if heavy := [stage for stage in final.lineage() if stage.needs_models and stage not in existing]:
        import torch

        from overopt.pipeline import memory

        # Without a look at the GPUs' number: the ranks may be meant for several nodes.
        trainer = settle(config.trainer, 0 if config.trainer.processes else torch.cuda.device_count())
        needs, room = {stage.name: memory.needed(stage, config, trainer) for stage in heavy}, memory.available(trainer)
        actions |= {name: f"build  up to about {size / 1e9:.1f} GB per rank" for name, size in needs.items()}
        if too_large := [name for name, size in needs.items() if size > room]:
            note(
                f"warning: {', '.join(too_large)} may not fit the {room / 1e9:.0f} GB that a rank has here. Try "
                "trainer.precision=bf16, trainer=zero3, method.lora.rank=16, gold.when=after, or a lower "
                "trainer.micro_batch_tokens or trainer.sampling_batch_size."
            )
    return actions
