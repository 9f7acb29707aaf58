"""The `cmlp` command: parse arguments, call the library, print the result.

Each command imports its heavy dependencies in its body, so that `cmlp --help` starts quickly.
"""
