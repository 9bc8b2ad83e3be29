"""`python -m tilery`."""

from tilery.cli.main import main

main()
