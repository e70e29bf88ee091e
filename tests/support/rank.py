"""What `jobs.call_on` starts on each rank: it calls functions of the test modules."""

import ast
import gc
import sys
from importlib import import_module

if __name__ == "__main__":
    gc.disable()  # imports make no garbage, and what they make need not be looked at again
    calls = [
        (getattr(import_module(module), name), arguments)
        for module, name, arguments in ast.literal_eval(sys.argv[1])
    ]
    gc.freeze()
    gc.enable()
    for function, arguments in calls:
        function(*arguments)
