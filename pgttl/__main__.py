from pgttl.cli import main

main()
