from frcnn.cli import main

main()
