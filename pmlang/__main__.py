from pmlang.cli import main

main()
