"""What a row's fields mean, and which layout a row is in."""

from overopt.data.layouts import candidates, pairs, plain, squad
from overopt.data.reading import listed
from overopt.data.rows import Row
from overopt.data.table import Layout

# The first that matches is taken, so a layout stands before those whose fields it includes.
LAYOUTS: tuple[Layout, ...] = (
    pairs.PAIRS,
    pairs.COMPARISONS,
    squad.SQUAD,
    candidates.CANDIDATES,
    candidates.RATINGS,
    plain.CONVERSATIONS,
    plain.INSTANCES,
    plain.DEMONSTRATIONS,
    plain.PROMPTS,
    plain.TEXT,
)


def recognise(row: Row) -> Layout:
    if name := row.reading.settings.layout:
        return next(layout for layout in LAYOUTS if layout.name == name)
    matching = [layout for layout in LAYOUTS if layout.matches(row)]
    if not matching and (empty := [field for field in ("prompt", "messages", "text") if row.columns_for(field)]):
        raise row.missing(empty[0])
    if not matching:
        raise row.error(
            f"no prompt, and no known layout, in the fields found: {listed(row.entry.values) or 'none'}. "
            "Name the prompt's field with data.columns.prompt=NAME, and others likewise (response, chosen, "
            "rejected, messages, text). A table needs a header line."
        )
    mapped = (row.reading.names.mapped.keys() & row.placed.keys()) - {"references", "step", "reasoning"}
    return next((layout for layout in matching if mapped <= set(layout.fields)), matching[0])
