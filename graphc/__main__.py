from graphc.cli.main import main

main()
