from shiftzoo.cli.app import main

main()
