"""The proxy: one scorer, or the members of an ensemble, each trained in a stage of its own."""

from overopt.algorithms.settings import RewardTraining
from overopt.base import seeds
from overopt.base.errors import UserError
from overopt.config import ModelProxy, part
from overopt.models.roles import Role
from overopt.scorers.function import ScorerRole
from overopt.stages.parts import Parts, numbered, tried
from overopt.stages.plan_labels import plan_labels
from overopt.store.stage import Stage

Members = tuple[ScorerRole | Stage, ...]


def plan_members(parts: Parts) -> Members:
    """The scorers that the rule combines. Averaged weights make one."""
    settings, roles = parts.config.proxy, parts.inputs.proxies
    if not isinstance(settings, ModelProxy):
        return (parts.ready(roles[0]),)
    untrained = [role for role in roles if needs_training(parts, role)]
    is_repeated = isinstance(settings.members, int) and settings.members > 1
    if is_repeated and not untrained:
        raise UserError(
            f"proxy.members={settings.members}: {settings.model.path} is used as it stands, so the members would be "
            "the same.\nName different ones with 'proxy.members=[A,B]', or train each with proxy.train=true."
        )
    if not untrained:
        return tuple(map(parts.ready, roles))
    labels = plan_labels(parts)
    members = tuple(
        _trained(parts, role, labels, number) if needs_training(parts, role) else parts.ready(role)
        for number, role in enumerate(roles)
    )
    if settings.combine != "weights" or not is_repeated:
        return members
    from overopt.stages.supervised import average_proxies

    inputs = {"members": members, "labels": labels, "limits": parts.inputs.limits}
    return (Stage("proxy_average", 1, average_proxies, inputs, _model(untrained[0]).saved_in),)


def plan_reward_model(parts: Parts) -> Stage:
    return _trained(parts, parts.inputs.proxies[0], plan_labels(parts), 0)


def needs_training(parts: Parts, role: ScorerRole) -> bool:
    settings = parts.config.proxy
    if not isinstance(settings, ModelProxy):
        return False
    return not _model(role).is_classifier if settings.train is None else settings.train


def _trained(parts: Parts, role: ScorerRole, labels: Stage, member: int) -> Stage:
    settings, seed = parts.config.proxy, parts.config.seed
    assert isinstance(settings, ModelProxy)
    if settings.label or settings.versus:
        raise UserError("proxy.label: a trained proxy has one output. Remove it, or set proxy.train=false.")
    proxy, name = tried(_model(role)), numbered("proxy", member)
    own_seed = seeds.derive(seed, "member", member) if member else seed
    inputs = {
        "proxy": proxy,
        "name": name,
        "labels": labels,
        "settings": part(settings, RewardTraining),
        "limits": parts.inputs.limits,
        "seed": own_seed,
        "head_seed": seeds.derive(seed if settings.shared_head else own_seed, "head"),
    }
    from overopt.stages.supervised import train_proxy

    return Stage(name, parts.training_version, train_proxy, inputs, proxy.saved_in)


def _model(role: ScorerRole) -> Role:
    assert isinstance(role, Role)
    return role
