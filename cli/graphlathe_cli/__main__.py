from graphlathe_cli.main import main

main()
