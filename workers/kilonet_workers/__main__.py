from kilonet_workers.cli.main import main

main()
