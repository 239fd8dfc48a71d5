"""`python -m tpurec`."""

from tpurec.cli.main import main

main()
