"""Compile the grammars on standard input, within limits that kill this process.

It prints a line when it is ready, and one for each grammar: empty, or the error, which is then the last.
"""

import json
import resource
import sys

from llguidance import LLTokenizer

from foveal_shared.grammars import compile_grammar

CPU_SECONDS = 2
_MEMORY_BYTES = 2**30
_STACK_BYTES = 2**19  # compiling recurses, and the engine's threads have four times as much or more


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_STACK, (_STACK_BYTES, _STACK_BYTES))
    tokenizer = LLTokenizer("byte")
    print("ready", flush=True)
    for lark in json.load(sys.stdin.buffer):
        try:
            compile_grammar(tokenizer, lark)
        except ValueError as error:
            print(json.dumps(str(error)))
            return
        print(flush=True)


if __name__ == "__main__":
    main()
