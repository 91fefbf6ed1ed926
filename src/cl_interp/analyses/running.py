"""Running the analyses, each once for a given store."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

from cl_interp.analyses.analysis import Analysis
from cl_interp.keys import key_of, source_key
from cl_interp.store.context import Context
from cl_interp.store.findings import Findings


def run_analyses(context: Context, analyses: Sequence[Analysis]) -> None:
    """Put each analysis's findings into `context.findings`."""
    for analysis in analyses:
        read = [
            vars(context.findings[name].to_shard())
            for name in analysis.reads
            if name in context.findings
        ]
        context.code = key_of(_code(analysis))
        key = key_of(context.key, analysis.name, analysis.settings, context.code, read)
        if key not in context.shards:
            context.shards.write(key, analysis.compute(context).to_shard())
        context.findings[analysis.name] = Findings.from_shard(context.shards.read(key))


def _code(analysis: Analysis) -> list[object]:
    """Our analyses' source, and a user's: its file, or in a notebook the function's own text."""
    compute = inspect.unwrap(getattr(analysis.compute, "func", analysis.compute))
    code: list[object] = [source_key(Path(__file__).parent)]
    with suppress(OSError, TypeError):
        file = Path(inspect.getfile(compute))
        return [*code, file.read_bytes() if file.is_file() else inspect.getsource(compute)]
    return [*code, uuid4()]  # its source is unknown, so it runs every time
