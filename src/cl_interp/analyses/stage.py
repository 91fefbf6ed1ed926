"""Running an analysis once for a given store."""

import inspect
from dataclasses import replace

from cl_interp.analyses.analysis import Analysis
from cl_interp.keys import code_key, key_of
from cl_interp.store.context import Context
from cl_interp.store.findings import Findings


def run_analysis(analysis: Analysis, context: Context) -> Findings:
    """Its findings: from the store if they are current, and otherwise computed and stored."""
    module = inspect.getmodule(getattr(analysis.compute, "func", analysis.compute))
    # Where a script holds more than the analysis, an edit elsewhere in it must not outdate this.
    in_script = module is None or module.__name__ == "__main__"
    code = key_of(
        getattr(analysis.compute, "func", analysis.compute),
        code_key(__name__),
        None if module is None or in_script else code_key(module.__name__),
    )
    read = [
        context.findings[name].to_shard() for name in analysis.reads if name in context.findings
    ]
    key = key_of(context.key, analysis.name, analysis.compute, analysis.settings, code, read)
    shard = context.shards.cached(
        key, lambda: analysis.compute(replace(context, code=code)).to_shard(), owner=context.key
    )
    return Findings.from_shard(shard)
