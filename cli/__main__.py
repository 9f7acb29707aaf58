"""Entry point of `python -m cli`."""

from .main import main

main()
