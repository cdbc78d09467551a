"""Run one function of one contender in this process: `task.py MODULE FUNCTION JSON-ARGUMENTS`."""

import json
import sys
from importlib import import_module

import django

if __name__ == "__main__":
    django.setup()
    module, function, arguments = sys.argv[1:]
    result = getattr(import_module(f"benchmarks.contenders.{module}"), function)(
        *json.loads(arguments)
    )
    print(json.dumps(result))
