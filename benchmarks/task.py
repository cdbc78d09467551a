"""Run one function of one contender in this process: `task.py MODULE FUNCTION JSON-ARGUMENTS`."""

import json
import sys
from importlib import import_module

if __name__ == "__main__":
    if "gevent" in sys.argv[1]:  # Before anything else is imported.
        import_module("gevent.monkey").patch_all()
    import django

    django.setup()
    module, function, arguments = sys.argv[1:]
    result = getattr(import_module(f"benchmarks.contenders.{module}"), function)(
        *json.loads(arguments)
    )
    print(json.dumps(result))
