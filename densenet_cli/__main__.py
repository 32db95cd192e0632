from densenet_cli.cli.app import main

main()
