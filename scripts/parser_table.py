"""usage: parser_table.py sglang|dynamo

Prints the flags of the installed release's parser, as `check` reads them from
sgl_dsv4_pools/launchfiles/tables/. Each flag is [names, nargs, type, choices, state].
For a release that checks its environment at start-up, it also prints each variable as
[name, type], and each removed one as [name, the flags and variables that replace it].
"""

import argparse
import json
import re
import sys

TYPES = {
    "int": "int",
    "float": "float",
    "human_readable_int": "size",
    "loads": "json",
    "json_list_type": "json",
    "parse_cuda_graph_config_arg": "graphs",
    "_parse_strict_thinking": "truth",
    "_paged_experts_num_resident": "auto-or-count",
}
VARIABLE_TYPES = {"EnvBool": "truth", "EnvInt": "int", "EnvFloat": "float"}


def row(action):
    state = "deprecated" * type(action).__name__.startswith("Deprecated")
    kind = TYPES.get(getattr(action.type, "__name__", ""), "text")
    choices = sorted(map(str, action.choices)) if action.choices else None
    nargs = 1 if action.nargs is None else action.nargs
    is_removed = getattr(action, "error_message", None)
    return [action.option_strings, nargs, kind, choices, "removed" if is_removed else state]


def sglang():
    from sglang.srt.model_executor.cuda_graph_config import ALLOWED_KEYS_PER_PHASE
    from sglang.srt.server_args import ServerArgs
    from sglang.srt.utils.server_args_config_parser import ConfigArgumentMerger

    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    merger = ConfigArgumentMerger(parser)
    return {
        "flags": sorted(map(row, parser._actions)),
        "config_switches": sorted(set(merger.store_true_actions)),
        "config_refuses": sorted(merger.unsupported_actions),
        "graph_keys": sorted(
            f"{phase}.{key}" for phase, keys in ALLOWED_KEYS_PER_PHASE.items() for key in keys
        ),
        **variables(),
    }


def variables():
    from sglang.srt import environ

    if not hasattr(environ, "REMOVED_ENVS"):
        return {}
    return {
        "variables": sorted(
            [name, VARIABLE_TYPES.get(type(field).__name__.removesuffix("WithAlias"), "text")]
            for name, field in vars(environ.Envs).items()
            if isinstance(field, environ.EnvField)
        ),
        "removed_variables": sorted(
            [name, re.findall(r"--[\w-]+|SGLANG_\w+", advice)]
            for name, advice in environ.REMOVED_ENVS.items()
        ),
    }


def dynamo_worker():
    from dynamo.common.configuration.groups.router_args import add_worker_router_arguments
    from dynamo.common.configuration.groups.runtime_args import DynamoRuntimeArgGroup
    from dynamo.sglang.backend_args import DynamoSGLangArgGroup

    worker = argparse.ArgumentParser()
    DynamoRuntimeArgGroup().add_arguments(worker)
    DynamoSGLangArgGroup().add_arguments(worker)
    add_worker_router_arguments(worker)
    return worker


def dynamo():
    return {"flags": sorted(map(row, dynamo_worker()._actions))}


def dump(table):
    """An item a line, so that a new release reads well as a diff."""
    lists = (
        f"{json.dumps(key)}: [\n" + ",\n".join(map(json.dumps, items)) + "\n]"
        for key, items in table.items()
    )
    return "{\n" + ",\n".join(lists) + "\n}"


if __name__ == "__main__":
    print(dump({"sglang": sglang, "dynamo": dynamo}[sys.argv[1]]()))
