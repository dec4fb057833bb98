"""Self-instruct: one instruction with several inputs and outputs."""

from collections.abc import Iterator

from overopt.data.records import Record
from overopt.data.rows import Row, Unusable
from overopt.data.table import Layout
from overopt.data.turns import prompt_of


def _records(row: Row) -> Iterator[Record]:
    *earlier, instruction = prompt_of(row)
    instances = row.objects("instances", row.need("instances"))
    if not instances:
        raise Unusable("instructions with no instances")
    for instance in instances:
        output = instance.get("output")
        if output is None:
            raise row.wrong("instances", instance, "an instance with an output")
        outputs = output if isinstance(output, list) and output else [output]
        answer, references = row.text("instances", outputs[0]), row.references("instances", outputs)
        context = "" if instance.get("input") is None else row.text("instances", instance["input"])
        prompt = (*earlier, instruction._replace(context=context))
        yield Record("demonstration", prompt, (answer,), origin=row.origin, references=references)


LAYOUT = Layout(
    "instances",
    ("system", "prompt", "instances"),
    lambda row: row.has("prompt") and row.has("instances"),
    lambda table: table.records(_records),
)
