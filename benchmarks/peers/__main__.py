"""The far end of `harness.call`: python -m benchmarks.peers MODULE:FUNCTION ARGUMENTS_JSON ANSWER_FILE."""

import json
import pkgutil
import sys
from pathlib import Path

if __name__ == "__main__":
    function, arguments, answer = sys.argv[1:]
    result = pkgutil.resolve_name(function)(**json.loads(arguments))
    Path(answer).write_text(json.dumps(result))
