from tpurec.cli.main import main

main()
