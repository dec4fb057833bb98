"""Libraries that only some features need."""

from importlib.util import find_spec

from overopt.base.errors import UserError


def require(module: str, extra: str, feature: str) -> None:
    """Refuse a feature whose library is missing. Nothing is imported, so a run can check before it does any work."""
    if find_spec(module) is None:
        raise UserError(f"{feature} needs the library {module}. Install it with: pip install 'overopt[{extra}]'")
